"""Reads `quantization_config`: which format each weight has, if it is packed."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from k3_kernels.formats import Format, mxfp4, nvfp4
from k3_kernels.formats.int4 import Int4
from k3_plugin.errors import K3Error
from k3_plugin.model.fields import Fields

_OTHER_METHODS = {
    "awq": "AutoAWQ's own layout",
    "gptq": "AutoGPTQ's own layout",
    "fp8": "fp8",
    "modelopt": "NVIDIA ModelOpt's layout",
    "modelopt_mixed": "NVIDIA ModelOpt's layout",
    "modelopt_fp4": "NVIDIA ModelOpt's layout",
    "quark": "AMD Quark's layout",
}
_NOT_LINEAR = re.compile(r"embed_tokens|\.gate$")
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


@dataclass(frozen=True)
class Quantization:
    """Matches modules as compressed-tensors does. Their names lack the checkpoint's prefix.

    This is only what the config leads one to expect. Real `ignore` lists are incomplete, so the
    files have the last word on which weights are packed.
    """

    targets: tuple[tuple[str, Format], ...] = ()  # from the most specific
    ignore: tuple[str, ...] = ()
    prefix: str = ""
    asks_for_quantized_activations: bool = False
    has_cache_scales: bool = False  # for a host's fp8 cache; ours needs none

    def describe(self) -> str | None:
        """Says what a user should know of the formats, unless they are the release's own."""
        formats = {format for _, format in self.targets}
        if formats <= {mxfp4.MXFP4} and not (
            self.asks_for_quantized_activations or self.has_cache_scales
        ):
            return None
        line = f"Weights in {' and '.join(sorted(map(str, formats)))} stay packed. "
        line += "Activations are not quantised"
        line += (
            ", although the config asks for that." if self.asks_for_quantized_activations else "."
        )
        if self.has_cache_scales:
            line += " The checkpoint's scales for an fp8 cache are not used."
        if any(isinstance(format, Int4) and format.reordered for format in formats):
            line += " Activation order makes a CPU decode them about ten times slower."
        return line

    def expected_format(self, module: str) -> Format | None:
        name = self._full_name(module)
        if not self.targets or not self._ignored_names.isdisjoint(_spellings(name)):
            return None
        if any(_matches(pattern, name) for pattern in self._ignored_patterns):
            return None
        return self._match(name, is_linear=not _NOT_LINEAR.search(module))

    def format_of_packed(self, module: str) -> Format | None:
        """Returns the format of a weight that the files hold packed, expected or not."""
        if len(formats := {format for _, format in self.targets}) == 1:
            return formats.pop()
        return self._match(self._full_name(module), is_linear=True)

    def _match(self, name: str, is_linear: bool) -> Format | None:
        for spelling in _spellings(name):
            for target, format in self.targets:
                if _matches(target, spelling):
                    return format
        return dict(self.targets).get("Linear") if is_linear else None

    def _full_name(self, module: str) -> str:
        return self.prefix + (module if module == "lm_head" else f"model.{module}")

    @cached_property
    def _ignored_names(self) -> frozenset[str]:
        return frozenset(self.ignore)

    @cached_property
    def _ignored_patterns(self) -> list[str]:
        return [entry for entry in self.ignore if entry.startswith("re:")]


def _matches(target: str, name: str) -> bool:
    return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name


def _spellings(name: str) -> tuple[str, str, str]:
    """Returns a module's name as released, as transformers saves it, and as it runs it."""
    saved = (
        name.replace(".w1", ".gate_proj").replace(".w3", ".up_proj").replace(".w2", ".down_proj")
    )
    running = saved.replace(".block_sparse_moe.", ".mlp.").replace(".f_", ".forget_gate.f_")
    return name, saved.replace(".mlp.", ".block_sparse_moe."), running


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
            _matches(entry, "")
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
