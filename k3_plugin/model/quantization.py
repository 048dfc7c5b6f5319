"""Says which format each weight has, if it is packed."""

import re
from dataclasses import dataclass
from functools import cached_property

from k3_kernels.formats import Format, mxfp4
from k3_kernels.formats.int4 import Int4

_NOT_LINEAR = re.compile(r"embed_tokens|\.gate$")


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
            line += " Activation order makes a CPU decode them two to eight times slower."
        return line

    def expected_format(self, module: str) -> Format | None:
        name = self._full_name(module)
        if not self.targets or not self._ignored_names.isdisjoint(_spellings(name)):
            return None
        if any(matches(pattern, name) for pattern in self._ignored_patterns):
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
                if matches(target, spelling):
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


def matches(target: str, name: str) -> bool:
    return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name


def _spellings(name: str) -> tuple[str, str, str]:
    """Returns a module's name as released, as transformers saves it, and as it runs it."""
    saved = (
        name.replace(".w1", ".gate_proj").replace(".w3", ".up_proj").replace(".w2", ".down_proj")
    )
    running = saved.replace(".block_sparse_moe.", ".mlp.").replace(".f_", ".forget_gate.f_")
    return name, saved.replace(".mlp.", ".block_sparse_moe."), running
