"""Runs the checks that were asked for, and gathers them into one report."""

import platform
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from k3_plugin.checkpoint.fingerprint import fingerprint
from k3_plugin.cli.probing.device import default_device, device_name
from k3_plugin.cli.probing.layerwise import open_source
from k3_plugin.cli.probing.server import Server
from k3_plugin.cli.reporting.checks import Check, all_pass
from k3_plugin.cli.verify.checkpoint import check_files, judge, run_layers
from k3_plugin.cli.verify.earlier import EarlierReport
from k3_plugin.cli.verify.ledger import Disagreement
from k3_plugin.cli.verify.serving import ServingChecks
from k3_plugin.errors import K3Error
from k3_plugin.serving.choices import choose

_PACKAGES = ("k3-plugin", "torch", "triton", "vllm", "sglang", "sglang-cpu")


class Report:
    def __init__(self, deterministic: bool) -> None:
        self.deterministic = deterministic
        self.serving: ServingChecks | None = None
        self.checks: list[Check] = []
        self.first: Disagreement | None = None
        self.versions = {"python": platform.python_version()}
        self.versions |= {name: p.version for name in _PACKAGES for p in distributions(name=name)}
        self.fingerprint: str | None = None
        self.signatures: list[Any] = []

    def check_server(self, server: Server, length: int | None, tolerance: float) -> None:
        self.serving = ServingChecks(server, length, tolerance, exact=self.deterministic)
        self.versions["server"] = f"{server.host} {server.version()}"
        self.checks += self.serving.run()

    def check_checkpoint(self, folder: Path, earlier: EarlierReport | None) -> None:
        device = default_device()
        # On a GPU the deterministic mode is the host's own, and changes none of our kernels.
        choices = choose(device.type, self.deterministic and device.type == "cpu")
        self.versions |= {"device": device_name(device), "kernels": choices.describe_kernels()}
        try:
            source, contents = open_source(folder, choices), check_files(folder)
        except K3Error as error:
            self.checks.append(Check("checkpoint", "failed", str(error)))
            return
        self.fingerprint = digest = fingerprint(folder)
        self.checks.append(Check("checkpoint", "ok", f"{contents}; fingerprint {digest[:16]}"))
        if formats := source.config.quantization.describe():
            self.checks.append(Check("formats", "ok", formats))

        ledger, self.signatures = run_layers(source, choices.numerics.projections)
        self.checks += judge(ledger, source.kernels)
        if self.serving and self.serving.cold and not ledger.first:
            self.checks.append(self.serving.compare_with_checkpoint(source))
        if earlier:
            self.checks += earlier.compare(self.versions, digest, self.signatures)
        self.first = ledger.first or (earlier.first_change(self.signatures) if earlier else None)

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
