"""Runs the checks that were asked for, and gathers them into one report."""

import platform
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from k3_plugin.checkpoint.fingerprint import fingerprint
from k3_plugin.cli.probing.device import configured_kernels, default_device, device_name
from k3_plugin.cli.probing.layerwise import open_source
from k3_plugin.cli.reporting.checks import Check, all_pass
from k3_plugin.cli.verify.checkpoint import check_files, judge, run_layers
from k3_plugin.cli.verify.earlier import EarlierReport
from k3_plugin.cli.verify.ledger import Disagreement
from k3_plugin.cli.verify.serving import ServingChecks
from k3_plugin.errors import K3Error

_PACKAGES = ("k3-plugin", "torch", "triton", "vllm", "sglang", "sglang-cpu")


class Report:
    def __init__(self) -> None:
        self.checks: list[Check] = []
        self.first: Disagreement | None = None
        self.versions = {"python": platform.python_version()}
        self.versions |= {name: p.version for name in _PACKAGES for p in distributions(name=name)}
        self.fingerprint: str | None = None
        self.signatures: list[Any] = []

    def check_server(self, serving: ServingChecks) -> None:
        self.versions["server"] = f"{serving.server.host} {serving.server.version()}"
        self.checks += serving.run()

    def check_checkpoint(self, folder: Path, serving: ServingChecks | None) -> None:
        device = default_device()
        kernels = configured_kernels(device)
        self.versions |= {"device": device_name(device), "kernels": kernels.description}
        try:
            source = open_source(folder, kernels, device)
            contents = check_files(folder)
        except K3Error as error:
            self.checks.append(Check("checkpoint", "failed", str(error)))
            return
        self.fingerprint = digest = fingerprint(folder)
        self.checks.append(Check("checkpoint", "ok", f"{contents}; fingerprint {digest[:16]}"))

        ledger, self.signatures = run_layers(source)
        self.first = ledger.first
        self.checks += judge(ledger, kernels)
        if serving and serving.cold and not self.first:
            self.checks.append(serving.compare_with_checkpoint(source))

    def compare_with(self, earlier: EarlierReport) -> None:
        if self.fingerprint:  # or the checkpoint could not be opened
            self.checks.append(earlier.compare_versions(self.versions))
            self.checks.append(earlier.compare_weights(self.fingerprint))
            self.checks.append(earlier.compare_outputs(self.signatures))
            self.first = self.first or earlier.first_change(self.signatures)

    def as_dict(self) -> dict[str, Any]:
        return {
            "format": 1,
            "passed": all_pass(self.checks),
            "first_disagreement": self.first and {"layer": self.first.layer, "op": self.first.op},
            "checks": list(map(asdict, self.checks)),
            "versions": self.versions,
            "fingerprint": self.fingerprint,
            "signatures": self.signatures,
        }
