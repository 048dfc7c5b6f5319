"""Measure what rounding costs a trained model, beside llama.cpp's 4-bit formats.

    python -m benchmarks.rounding_error HuggingFaceTB/SmolLM2-135M-Instruct --llama-cpp BIN
    python -m benchmarks.rounding_error demo/model --k3

Random weights have no outliers, so the slice cannot show this. The first form needs transformers,
and a model whose projections are `torch.nn.Linear`. The second tries other widths for some of K3's
own matrices. Each model is scored on text that it sampled itself, with exact weights.
"""

import argparse
import ctypes
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from k3_kernels.cpu_options import integer_experts, quantize
from k3_kernels.kernel_set import load_kernels
from k3_kernels.linear import int4
from k3_kernels.linear.rounded import Width, decode
from k3_plugin.checkpoint.rounded import Rounder
from k3_plugin.cli.bench.divergence import between
from k3_plugin.cli.probing.layerwise import open_source
from k3_plugin.cli.reporting.text import table
from k3_plugin.model.stack import K3Model
from k3_plugin.serving.choices import choose
from k3_plugin.serving.settings import Settings
from k3_plugin.serving.standalone import Caches, extend

SEQUENCES, TOKENS = 16, 64
GGML_TYPES = {"q4_0": 2, "q4_K": 12}  # as `enum ggml_type` numbers them

Change = Callable[[Tensor], Tensor]
Row = list[str]


def ours(width: Width, weight: Tensor) -> Tensor:
    return decode(quantize(load_kernels("cpu", weight.device), weight, width))


def theirs(library: ctypes.CDLL, kind: str, weight: Tensor) -> Tensor:
    """Rounds with llama.cpp's own code. Q4_K needs rows of 256s, so the rows are joined."""
    count, packed, out = ctypes.c_int64(weight.numel()), *torch.empty(2, *weight.shape)
    source, middle, target = (ctypes.c_void_p(t.data_ptr()) for t in (weight, packed, out))
    zero, one = ctypes.c_int64(0), ctypes.c_int64(1)
    library.ggml_quantize_chunk(GGML_TYPES[kind], source, middle, zero, one, count, None)
    getattr(library, f"dequantize_row_{kind}")(middle, target, count)
    return out


def scores(exact: Tensor, other: Tensor) -> Row:
    agreement = (exact.argmax(-1) == other.argmax(-1)).float().mean()
    return [*(f"{nats:.5f}" for nats in between(exact, other).values()), f"{agreement:.1%}"]


def public_model_rows(name: str, library: ctypes.CDLL) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    first = torch.randint(model.config.vocab_size, (SEQUENCES, 1))
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    text = model.generate(first, attention_mask=torch.ones_like(first), do_sample=True, **lengths)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    stored = {n: layer.weight.data for n, layer in layers.items()}
    exact = model(text).logits.flatten(0, 1).log_softmax(-1)

    def measure(label: str, changes: dict[str, Change], activations: bool = False) -> Row:
        """Applies the first change whose pattern a layer's name holds."""
        error = size = 0.0
        for n, layer in layers.items():
            change = next((change for part, change in changes.items() if re.search(part, n)), None)
            weight = change(stored[n]) if change else stored[n]
            if change:
                error += float((weight - stored[n]).square().sum())
                size += float(stored[n].square().sum())
            layer.weight = torch.nn.Parameter(weight)
            layer.forward = partial(multiply, weight, activations and change is four)
        rounded = model(text).logits.flatten(0, 1).log_softmax(-1)
        return [label, *scores(exact, rounded), f"{(error / size) ** 0.5:.2%}"]

    four, eight = partial(ours, "int4"), partial(ours, "int8")
    yield ["", "mean KL", "median KL", "same best token", "weight error"]
    for kind in GGML_TYPES:
        yield measure(kind.upper(), {"_proj": partial(theirs, library, kind)})
    yield measure("int4", {"_proj": four})
    yield measure("int4, 8-bit activations", {"_proj": four}, True)
    yield measure("the same, keys and values in int8", {"[kv]_proj": eight, "_proj": four}, True)
    yield measure("int8", {"_proj": eight})
    yield measure("only the head, in int4", {"lm_head": four}, True)
    yield measure("only the head, in int8", {"lm_head": eight})


def multiply(weight: Tensor, rounds: bool, x: Tensor) -> Tensor:
    return (int4.round_activations(x.flatten(0, -2)).view_as(x) if rounds else x) @ weight.T


@dataclass(frozen=True)
class Narrower(Rounder):
    """Rounds to int4 what that mode keeps in int8, if its name holds a pattern."""

    pattern: str = ""

    def width(self, name: str) -> Width | None:
        usual = super().width(name)
        return "int4" if usual and re.search(self.pattern, name) else usual


def k3_rows(folder: Path) -> Iterator[Row]:
    source = open_source(folder, choose("cpu", settings=Settings(projections="int4")))
    kernels, usual = load_kernels("cpu", source.device), source.rounded
    assert isinstance(usual, Rounder)
    model = K3Model(replace(source, kernels=kernels, rounded=None))
    caches = Caches(model, 4 * SEQUENCES)
    text = [torch.randint(source.config.vocab_size // 2, (4 * SEQUENCES, 1))]
    for _ in range(TOKENS):
        logits = torch.cat(list(extend(caches, dict(enumerate(text[-1].tolist()))).values()))
        text.append(logits.softmax(-1).multinomial(1))
    prompts = dict(enumerate(torch.cat(text, dim=1).tolist()))

    def run(model: K3Model) -> Tensor:
        logits = extend(Caches(model, len(prompts)), prompts)
        return torch.cat(list(logits.values())).log_softmax(-1)

    def narrower(pattern: str) -> K3Model:
        return K3Model(replace(source, rounded=Narrower(**vars(usual), pattern=pattern)))

    exact = run(model)
    yield ["", "mean KL", "median KL", "same best token"]
    for label, other in {
        "int4": K3Model(source),
        "with KDA's gates in int4 too": narrower(r"\.([fg]_[ab]|b)_proj"),
        "with kv_a_proj in int4 too": narrower("kv_a_proj"),
        "with the head in int4 too": narrower("lm_head"),
        "only the experts' 8-bit activations": K3Model(
            replace(source, kernels=integer_experts(kernels), rounded=None)
        ),
    }.items():
        yield [label, *scores(exact, run(other))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    kind = parser.add_mutually_exclusive_group(required=True)
    kind.add_argument("--llama-cpp", type=Path, metavar="BIN", help="holds libggml-base.so")
    kind.add_argument("--k3", action="store_true", help="the model is a K3")
    args = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        if args.k3:
            rows = k3_rows(Path(args.model))
        else:
            rows = public_model_rows(args.model, ctypes.CDLL(args.llama_cpp / "libggml-base.so"))
        print(table(list(rows)))


if __name__ == "__main__":
    main()
