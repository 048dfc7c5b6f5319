"""A field that is absent or null means what it means in Moonshot's code, or is refused."""

import ast

import pytest

from k3_plugin import K3Error
from k3_plugin.model.config import K3Config
from tests import checkpoints, moonshot

TEXT = checkpoints.read_config()["text_config"]


def test_an_absent_field_takes_moonshots_default():
    moonshots_config = moonshot.module("configuration_kimi_k3").KimiLinearConfig
    defaulted = set()
    # Moonshot's model asserts that `mla_use_nope` is true, so their default of false never runs.
    for name in TEXT.keys() - {"mla_use_nope"}:
        text = {other: value for other, value in TEXT.items() if other != name}
        try:
            ours = K3Config.from_dict(text)
        except K3Error:
            continue
        theirs = getattr(moonshots_config(**text), name, None)
        assert K3Config.from_dict(text | {name: theirs}) == ours, name
        defaulted.add(name)
    assert defaulted >= {"hidden_act", "activation_situ_beta", "rms_norm_eps"}


@pytest.mark.parametrize("name", ["activation_situ_beta", "activation_situ_linear_beta"])
def test_a_null_cap_is_read_as_moonshot_reads_it(name):
    """Their model file needs GPU libraries to import, so only its one function is run."""
    tree = ast.parse((moonshot.source_folder() / "modeling_kimi_linear.py").read_text())
    tree.body = [n for n in tree.body if getattr(n, "name", "") == "_get_situ_activation_params"]
    scope = dict(vars(moonshot.module("configuration_kimi_k3")))
    exec(compile(tree, "moonshot", "exec"), scope)

    text = TEXT | {name: None}
    ours = K3Config.from_dict(text).activation
    theirs = scope["_get_situ_activation_params"](scope["KimiLinearConfig"](**text))
    assert (ours.gate_cap, ours.up_cap) == theirs
