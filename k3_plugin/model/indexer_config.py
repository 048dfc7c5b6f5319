"""Reads Kimi K3.1's `dsa_config`. It refuses what we lack, so K3.1 never silently runs dense."""

from dataclasses import dataclass

from k3_plugin.model.fields import Fields

MODEL_TYPE, ARCHITECTURE = "kimi_k31", "KimiK31ForConditionalGeneration"

_OPTIONS = {
    "dsa_layers",
    "index_topk",
    "index_num_heads",
    "index_head_dim",
    "index_rope_dim",
    "index_k_norm_type",
    "index_norm_eps",
    "indexer_use_fp8",
    "index_topk_freq",
    "index_skip_topk_offset",
}


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    head_size: int
    top_k: int


def read_indexer(
    outer: Fields, text: Fields, mla_layers: frozenset[int], eps: float
) -> IndexerConfig | None:
    if "dsa_config" not in text:
        _refuse_signs_of_sparsity(outer, text)
        return None

    dsa = text.section("dsa_config")
    if unknown := [name for name in dsa.values if name in dsa and name not in _OPTIONS]:
        dsa.refuse(unknown[0], "is an option of sparse attention that is not implemented")
    wanted, listed = sorted(n + 1 for n in mla_layers), dsa.get("dsa_layers")
    is_list = isinstance(listed, list | tuple) and all(type(n) is int for n in listed)
    if not is_list or sorted(listed) != wanted:
        dsa.refuse("dsa_layers", f"is {listed!r}, but must equal full_attn_layers, {wanted}")
    if "q_lora_rank" not in text:
        text.refuse("q_lora_rank", "is missing, and the indexer's queries are made from it")

    dsa.one_of("index_rope_dim", 0)
    dsa.one_of("index_k_norm_type", "layernorm")
    dsa.one_of("index_norm_eps", eps)
    dsa.one_of("indexer_use_fp8", False)
    # At this frequency every layer selects for itself, whatever the offset.
    dsa.one_of("index_topk_freq", 1)
    dsa.count("index_skip_topk_offset", 1)
    return IndexerConfig(
        heads=dsa.count("index_num_heads"),
        head_size=dsa.count("index_head_dim"),
        top_k=dsa.count("index_topk"),
    )


def _refuse_signs_of_sparsity(outer: Fields, text: Fields) -> None:
    for fields in (outer, text):
        signs = {
            MODEL_TYPE: fields.get("model_type", "") == MODEL_TYPE,
            ARCHITECTURE: ARCHITECTURE in str(fields.get("architectures", "")),
            f"{fields.path}index_topk": "index_topk" in fields,
            f"a top-level {fields.path}dsa_config": "dsa_config" in fields,
        }
        if found := [sign for sign, present in signs.items() if present]:
            text.refuse(
                "dsa_config",
                f"is missing, but {found[0]} calls for sparse attention, "
                "and dense attention would give wrong output",
            )
