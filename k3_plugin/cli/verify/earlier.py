"""Reads the report of an earlier run, and says what has changed since."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch

from k3_plugin.cli.reporting.checks import Check
from k3_plugin.cli.verify.ledger import Disagreement, row_errors
from k3_plugin.cli.verify.signature import SUBLAYERS, Signature
from k3_plugin.errors import K3Error

TOLERANCE = 1e-3


class EarlierReport(msgspec.Struct):
    format: Annotated[float, msgspec.Meta(ge=1, le=1)]  # some tools save 1 as 1.0
    versions: dict[str, Any]
    fingerprint: str
    signatures: Annotated[list[Signature], msgspec.Meta(min_length=1)]

    @classmethod
    def read(cls, path: Path) -> "EarlierReport":
        try:  # Unlike msgspec, json accepts a byte-order mark and UTF-16.
            return msgspec.convert(json.loads(path.read_bytes()), cls)
        except msgspec.ValidationError as error:
            remedy = "Write one with `k3 verify MODEL --output FILE`."
            raise K3Error(f"{path} is not a report in format 1: {error}. {remedy}") from None
        except (ValueError, RecursionError) as error:
            raise K3Error(f"{path} is not valid JSON: {error}.") from None

    def compare(self, versions: dict, fingerprint: str, layers: list[Signature]) -> Iterator[Check]:
        pairs = {k: (self.versions.get(k), versions.get(k)) for k in self.versions | versions}
        changed = [f"{key} {old} → {new}" for key, (old, new) in pairs.items() if old != new]
        yield Check("earlier versions", "ok", "; ".join(changed) or "the same")

        if fingerprint == self.fingerprint:
            yield Check("earlier weights", "ok", "the same fingerprint")
        else:
            detail = f"the fingerprint was {self.fingerprint[:16]}"
            yield Check("earlier weights", "failed", detail, "These are other weights, or damaged.")

        name, now, then = "earlier outputs", len(layers), len(self.signatures)
        if change := self.first_change(layers):
            yield Check(name, "failed", str(change), "Compare the weights, configs and versions.")
        elif now != then:
            detail = f"this run covers {now} layers, and that one {then}"
            yield Check(name, "failed", detail, "Compare two full runs of one model.")
        else:
            yield Check(name, "ok", f"all {now} layers agree within {TOLERANCE:g}")

    def first_change(self, signatures: list[Signature]) -> Disagreement | None:
        for layer, (now, then) in enumerate(zip(signatures, self.signatures, strict=False)):
            for name in SUBLAYERS:
                errors = row_errors(torch.tensor(now[name]), torch.tensor(then[name]))
                # The worst token is left out, as a tie between experts may change any one.
                if not (moved := float(errors.sort().values[-2])) <= TOLERANCE:
                    return Disagreement(layer, name, f"its output has moved by {moved:.2g}")
        return None
