import torch
from torch import Tensor

from k3_kernels.cpu_runtime import FLOATS, launch, require, require_sequences
from k3_kernels.library import library_op
from k3_kernels.mla import MlaCache
from k3_kernels.mla.fp8 import as_stored
from k3_kernels.sequences import Sequences


def mla(
    query: Tensor,
    latent: Tensor,
    kv_b: Tensor,
    gate: Tensor | None,
    cache: MlaCache,
    sequences: Sequences,
) -> Tensor:
    require("query", query, [None] * 3, FLOATS)
    tokens, heads, query_size = query.shape
    latent = as_stored(latent, cache.pages)
    require("latent", latent, [tokens, None], [query.dtype, torch.float8_e4m3fn])
    require("kv_b", kv_b, [heads, None, None], FLOATS)
    require("pages", cache.pages, [None, None, latent.shape[1]], [latent.dtype])
    rows = require_sequences(sequences)
    require("page_table", cache.page_table, [rows, None], [torch.int32], dense=0)

    rope = latent.shape[1] - kv_b.shape[2]
    value_size = kv_b.shape[1] - (query_size - rope)
    if not 0 <= rope <= query_size or min(heads, kv_b.shape[2], value_size) < 1:
        raise ValueError(
            f"kv_b {list(kv_b.shape)} does not fit query {list(query.shape)} "
            f"and latent {list(latent.shape)}"
        )
    out = query.new_empty(tokens, heads * value_size)
    if gate is not None:
        require("gate", gate, out.shape, [query.dtype])

    starts, lengths = sequences.query_start, sequences.lengths
    _mla(out, query, latent, kv_b, gate, cache.pages, cache.page_table, starts, lengths)
    return out


@library_op("cpu_mla", mutates=("out", "pages"))
def _mla(
    out: Tensor,
    query: Tensor,
    latent: Tensor,
    kv_b: Tensor,
    gate: Tensor | None,
    pages: Tensor,
    page_table: Tensor,
    query_start: Tensor,
    lengths: Tensor,
) -> None:
    launch("mla", out, query, latent, kv_b, gate, pages, page_table, query_start, lengths)
