"""Reads a config's `quantization_config`, and refuses the schemes that no kernel decodes."""

import re
from collections.abc import Callable, Iterator
from typing import NoReturn

from k3_kernels.formats import Format, mxfp4, nvfp4
from k3_kernels.formats.int4 import Int4
from k3_plugin.errors import K3Error
from k3_plugin.model.fields import Fields
from k3_plugin.model.quantization import Quantization, matches

_OTHER_METHODS = {
    "awq": "AutoAWQ's own layout",
    "gptq": "AutoGPTQ's own layout",
    "fp8": "fp8",
    "modelopt": "NVIDIA ModelOpt's layout",
    "modelopt_mixed": "NVIDIA ModelOpt's layout",
    "modelopt_fp4": "NVIDIA ModelOpt's layout",
    "quark": "AMD Quark's layout",
}
# Moonshot's `ignore` list, which other builds copy, leaves out some weights that stay in bf16.
_IN_MOONSHOTS_LIST = r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"
_LEFT_OUT_BY_MOONSHOT = ("re:.*_res_proj$", r"re:.*\.routed_expert_")


def unreadable(what: str) -> K3Error:
    """Refuses a checkpoint whose weights are in a format that no kernel decodes."""
    return K3Error(
        f"This checkpoint's weights are in {what}, which k3-plugin does not read. It reads "
        "safetensors in bf16, and in compressed-tensors' MXFP4, NVFP4 and int4. Download one of "
        "those instead: moonshotai/Kimi-K3, RedHatAI/Kimi-K3-NVFP4, or for Kimi Linear, "
        "cyankiwi/Kimi-Linear-48B-A3B-Instruct-AWQ-4bit."
    )


def read_quantization(outer: Fields, text: Fields) -> Quantization:
    # llmcompressor writes the outer one, and leaves the release's own in `text_config`.
    owner = outer if "quantization_config" in outer else text
    if "bits" in _object_at(outer, "quantization"):
        raise unreadable("MLX's format")
    if "quantization_config" not in owner:
        return Quantization()
    config = owner.section("quantization_config")
    if "quant_method" not in config and "bits" in config:
        raise unreadable("MLX's format")
    if "quant_method" not in config and "quant_algo" in config:
        raise unreadable(_OTHER_METHODS["modelopt"])
    if "quant_method" not in config and {"load_in_4bit", "load_in_8bit"} & config.values.keys():
        raise unreadable("bitsandbytes' layout")
    if (method := str(config.get("quant_method"))) not in ("compressed-tensors", "mxfp4"):
        name = _OTHER_METHODS.get(method, "another program's scheme")
        raise unreadable(f"{name} (quant_method {method!r})")
    _refuse_extras(config)

    prefix = "language_model." if "text_config" in outer else ""
    ignore = tuple(_names(config, "ignore", []))
    if _IN_MOONSHOTS_LIST in ignore:
        ignore += _LEFT_OUT_BY_MOONSHOT
    if "config_groups" not in config:
        if method != "mxfp4" and config.get("format") != "mxfp4-pack-quantized":
            config.refuse("config_groups", "is missing")
        return Quantization(((r"re:.*\.experts\.", mxfp4.MXFP4),), ignore, prefix)

    sections = config.section("config_groups")
    groups = [sections.section(name) for name in sections.values]
    default = config.get("format", "mxfp4-pack-quantized" if method == "mxfp4" else None)
    targets = {
        target: format
        for group in groups
        if "weights" in group and (format := _read_format(group, default))
        for target in _names(group, "targets", ["Linear"])
    }
    ordered = sorted(targets.items(), key=lambda item: ("re:" in item[0], item[0]))
    activations = any("input_activations" in g or "output_activations" in g for g in groups)
    return Quantization(tuple(ordered), ignore, prefix, activations, "kv_cache_scheme" in config)


def _object_at(fields: Fields, name: str) -> Fields:
    return fields.section(name) if isinstance(fields.values.get(name), dict) else Fields({})


def _names(fields: Fields, name: str, default: list[str]) -> Iterator[str]:
    entries = fields.get(name, default)
    if not isinstance(entries, list | tuple) or not all(isinstance(e, str) for e in entries):
        fields.refuse(name, f"must be a list of names, not {entries!r}")
    for entry in entries:
        try:
            matches(entry, "")
        except re.error as error:
            fields.refuse(name, f"holds {entry!r}, which is not a regular expression: {error}")
        yield entry


def _refuse_extras(config: Fields) -> None:
    if (sparse := _object_at(config, "sparsity_config").get("format", "dense")) != "dense":
        raise unreadable(f"compressed-tensors' {sparse} format")
    transforms = _object_at(_object_at(config, "transform_config"), "config_groups")
    for group in map(transforms.section, transforms.values):
        uses = group.get("apply", [])
        if not isinstance(uses, list) or not all(map(_is_folded, uses)):
            raise unreadable(f"a rotated basis (the {group.get('type', 'unnamed')} transform)")


def _is_folded(rotation: object) -> bool:
    """A rotation that is wholly folded into the weights needs nothing of us."""
    return isinstance(rotation, dict) and str(rotation.get("location")).startswith("weight")


def _read_format(group: Fields, default: str) -> Format:
    weights, layout = group.section("weights"), str(group.get("format", default))
    kind, bits = (
        weights.get("type", "float" if "fp4" in layout else "int"),
        weights.get("num_bits", 4),
    )
    if layout == "mixed-precision" and bits == 4:  # early configs name no format for a group
        fp4 = "nvfp4" if weights.get("group_size", 0) == nvfp4.GROUP_SIZE else "mxfp4"
        layout = "pack-quantized" if kind == "int" else f"{fp4}-pack-quantized"
    if layout not in _READERS or bits != 4:
        _refuse_scheme(f"{'fp' if kind == 'float' else kind}{bits}", layout)
    return _READERS[layout](weights)


def _refuse_scheme(name: str, layout: str = "pack-quantized") -> NoReturn:
    raise unreadable(f"{name} (compressed-tensors' {layout!r})")


def _read_fp4(weights: Fields, format: Format, group_size: int) -> Format:
    weights.one_of("type", "float")
    weights.one_of("group_size", group_size)
    weights.one_of("symmetric", True)
    return format


def _read_int4(weights: Fields) -> Format:
    weights.one_of("type", "int")
    zero_points = not weights.flag("symmetric", True)
    by_row = weights.get("group_size", -1) == -1
    strategy = weights.get("strategy", "channel" if by_row else "group")
    if strategy == "channel":
        return Int4(None, zero_points)
    if strategy != "group":
        _refuse_scheme(f"int4 with the {strategy!r} strategy")
    if (size := weights.count("group_size")) < 32 or size.bit_count() > 1:
        _refuse_scheme(f"int4 in groups of {size}, not of 32, 64, 128 or a higher power of two")
    # "weight" and "static" change only how GPTQ rounded.
    order = weights.one_of("actorder", False, "weight", "static", "group", "dynamic", True)
    return Int4(size, zero_points, reordered=order in ("group", "dynamic", True))


_READERS: dict[str, Callable[[Fields], Format]] = {
    "mxfp4-pack-quantized": lambda weights: _read_fp4(weights, mxfp4.MXFP4, mxfp4.GROUP_SIZE),
    "nvfp4-pack-quantized": lambda weights: _read_fp4(weights, nvfp4.NVFP4, nvfp4.GROUP_SIZE),
    "pack-quantized": _read_int4,
}
