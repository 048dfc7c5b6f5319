"""Every reach into a host is declared, and a reach that has moved is an error."""

import ast
import json
import sys
import textwrap
from importlib import import_module

import pytest

from k3_plugin.hosts import reach
from tests.reference_data import ROOT

ADAPTERS = sorted((ROOT / "registry").rglob("*.py"))


@pytest.fixture(autouse=True)
def _own_declarations(monkeypatch):
    monkeypatch.setattr(reach, "DECLARED", set())
    monkeypatch.setattr(reach, "STAND_INS", [])


def test_a_patch_is_given_the_original_and_replaces_it(monkeypatch):
    monkeypatch.setattr(textwrap, "dedent", original := textwrap.dedent)

    @reach.patches("textwrap:dedent")
    def wrap(found, label):
        return found, label

    assert (textwrap.dedent, reach.DECLARED) == (original, {"textwrap:dedent"})
    wrap("ours")
    assert textwrap.dedent == (original, "ours")


@pytest.mark.parametrize("moved", ["textwrap:gone", "textwrap:Gone.fill", "textwrap.gone:fill"])
def test_a_move_is_named_and_nothing_is_patched(moved):
    original = textwrap.dedent
    with pytest.raises(reach.MovedError, match=f"{moved} has moved"):
        reach.patches("textwrap:dedent", moved)(lambda _: None)()
    with pytest.raises(reach.MovedError, match=f"{moved} has moved"):
        reach.uses(moved)(sys.exit)()
    assert textwrap.dedent is original


def test_a_stand_in_replaces_a_module_that_cannot_be_imported(monkeypatch, tmp_path):
    (tmp_path / "for_a_gpu.py").write_text("import absent\ndef kernel(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "for_a_gpu", None)  # so that it is removed afterwards
    del sys.modules["for_a_gpu"]
    for moved in ("for_a_gpu:gone", "gone:kernel", "gone.too:kernel"):
        with pytest.raises(reach.MovedError, match=f"{moved} has moved"):
            reach.stands_in_for(moved)(lambda: "ours")()

    apply = reach.stands_in_for("for_a_gpu:kernel")(lambda: "ours")
    assert reach.STAND_INS[-1] is apply
    apply()
    apply()
    assert import_module("for_a_gpu").kernel == "ours"


def test_a_subclass_checks_methods_and_instance_attributes():
    class Decoder(json.JSONDecoder): ...

    assert reach.inherits("raw_decode", "scan_once")(Decoder) is Decoder
    with pytest.raises(reach.MovedError, match=r"json.decoder:JSONDecoder._scan has moved"):
        reach.inherits("_scan")(Decoder)


def undeclared(source):
    """Finds private members that a file reads or overrides, and neither owns nor declares."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    on_self = [node for node in attributes if ast.unparse(node.value) in ("self", "cls")]
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    members = [member for node in classes for member in node.body]
    methods = {member.name for member in members if isinstance(member, ast.FunctionDef)}
    read = {node.attr for node in attributes} | {n.id for n in nodes if isinstance(n, ast.Name)}
    owned = {node.attr for node in on_self if isinstance(node.ctx, ast.Store)} | methods & read
    strings = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    declared = {text.replace(":", ".").rpartition(".")[2] for text in strings}
    private = {
        name
        for name in {a.attr for a in attributes} | methods
        if name[0] == "_" and name[1:2] != "_"
    }
    return private - owned - declared - {"_asdict", "_replace", "_C"}  # Python's and torch's


def test_the_adapters_declare_every_private_member_that_they_use():
    assert undeclared("class A(B):\n def _hook(self): return self._state") == {"_hook", "_state"}
    found = {str(path): undeclared(path.read_text()) for path in ADAPTERS}
    assert {name: members for name, members in found.items() if members} == {}
