"""Runs the checks that were asked for, and gathers them into one report."""

import platform
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from k3_plugin.checkpoint.fingerprint import fingerprint
from k3_plugin.cli.probing.device import configured_kernels, default_device, device_name
from k3_plugin.cli.reporting.checks import Check, all_pass
from k3_plugin.cli.verify.earlier import FORMAT, Report, compare_reports, first_change
from k3_plugin.cli.verify.fidelity import compare_with_checkpoint
from k3_plugin.cli.verify.headers import open_checked
from k3_plugin.cli.verify.layers import judge, run_layers
from k3_plugin.cli.verify.ledger import Disagreement
from k3_plugin.cli.verify.serving import ServingChecks
from k3_plugin.errors import K3Error

_PACKAGES = ("k3-plugin", "torch", "triton", "vllm", "sglang", "sglang-cpu")


class Verification:
    def __init__(
        self, folder: Path | None, serving: ServingChecks | None, earlier: Report | None
    ) -> None:
        self.checks: list[Check] = []
        self._first: Disagreement | None = None
        versions: dict[str, str | None] = {"python": platform.python_version()}
        versions |= {name: p.version for name in _PACKAGES for p in distributions(name=name)}
        self._facts: dict[str, Any] = {"versions": versions, "fingerprint": None, "signatures": []}

        if serving:  # first, as it takes seconds where the layers may take hours
            versions["server"] = f"{serving.server.host} {serving.server.version()}"
            self.checks += serving.run()
        if folder:
            self._check_checkpoint(folder, serving)
        if earlier and self._facts["fingerprint"]:
            self.checks += compare_reports(self._facts, earlier)
            self._first = self._first or first_change(self._facts, earlier)

    def report(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "passed": all_pass(self.checks),
            "first_disagreement": self._first
            and {"layer": self._first.layer, "op": self._first.op},
            "checks": list(map(asdict, self.checks)),
            **self._facts,
        }

    def _check_checkpoint(self, folder: Path, serving: ServingChecks | None) -> None:
        device = default_device()
        kernels = configured_kernels(device)
        self._facts["versions"] |= {"device": device_name(device), "kernels": kernels.description}
        try:
            weights, contents = open_checked(folder)
        except K3Error as error:
            self.checks.append(Check("checkpoint", "failed", str(error)))
            return
        self._facts["fingerprint"] = digest = fingerprint(folder)
        self.checks.append(Check("checkpoint", "ok", f"{contents}; fingerprint {digest[:16]}"))

        results = run_layers(weights, kernels, device)
        self._first, self._facts["signatures"] = results.ledger.first, results.signatures
        self.checks += judge(results.ledger, kernels)
        if serving and serving.cold and not self._first:
            self.checks.append(compare_with_checkpoint(serving, weights, kernels, device))
