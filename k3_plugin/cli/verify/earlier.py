"""Reads the report of an earlier run, and says what has changed since."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from k3_plugin.cli.reporting.checks import Check
from k3_plugin.cli.reporting.files import read_input
from k3_plugin.cli.verify.ledger import Disagreement
from k3_plugin.cli.verify.signature import PARTS, TOLERANCE, Signature, distance
from k3_plugin.errors import K3Error


class EarlierReport(msgspec.Struct):
    format: Literal[1]
    versions: dict[str, Any]
    fingerprint: str
    signatures: Annotated[list[Signature], msgspec.Meta(min_length=1)]

    @classmethod
    def read(cls, path: Path) -> "EarlierReport":
        try:  # Unlike msgspec, json accepts a byte-order mark and UTF-16.
            return msgspec.convert(json.loads(read_input(path)), cls)
        except msgspec.ValidationError as error:
            remedy = "Write one with `k3 verify MODEL --output FILE`."
            raise K3Error(f"{path} is not a report in format 1: {error}. {remedy}") from None
        except (ValueError, RecursionError) as error:
            raise K3Error(f"{path} is not valid JSON: {error}.") from None

    def compare_versions(self, now: dict[str, Any]) -> Check:
        pairs = {name: (self.versions.get(name), now.get(name)) for name in self.versions | now}
        changed = [f"{name} {old} → {new}" for name, (old, new) in pairs.items() if old != new]
        return Check("earlier versions", "ok", "; ".join(changed) or "the same")

    def compare_weights(self, fingerprint: str) -> Check:
        if fingerprint == self.fingerprint:
            return Check("earlier weights", "ok", "the same fingerprint")
        detail = f"the fingerprint was {self.fingerprint[:16]}"
        return Check("earlier weights", "failed", detail, "These are other weights, or damaged.")

    def compare_outputs(self, signatures: list[Signature]) -> Check:
        name, now, then = "earlier outputs", len(signatures), len(self.signatures)
        if change := self.first_change(signatures):
            return Check(name, "failed", str(change), "Compare the weights, configs and versions.")
        if now != then:
            detail = f"this run covers {now} layers, and that one {then}"
            return Check(name, "failed", detail, "Compare two full runs of one model.")
        return Check(name, "ok", f"all {now} layers agree within {TOLERANCE:g}")

    def first_change(self, signatures: list[Signature]) -> Disagreement | None:
        for layer, (now, then) in enumerate(zip(signatures, self.signatures, strict=False)):
            for part in PARTS:
                if not (moved := distance(now[part], then[part])) <= TOLERANCE:
                    return Disagreement(layer, part, f"its output has moved by {moved:.2g}")
        return None
