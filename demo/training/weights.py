"""The trainable tensors, and how the checkpoint's tensors follow from them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from demo.training.guidance import OWNER_COUNT
from demo.training.mxfp4 import rounded
from demo.training.settings import CONFIG, WIDTH
from k3_plugin.chat.vocabulary import MARKER_IDS
from k3_plugin.checkpoint.layout import tensor_slices
from k3_plugin.model.config import K3Config
from k3_plugin.model.vision_config import VisionConfig

# Experts are trained as plain matrices, and packed on export.
TEXT = K3Config.from_dict({**CONFIG["text_config"], "quantization_config": None})
VISION = VisionConfig.from_dict(CONFIG)
PATCH_FILTERS = "vision_tower.patch_embed.proj.weight"
PROBE = "owner_probe"  # serves only training
_TABLES = ("embed_tokens.weight", "lm_head.weight")


class Weights:
    """A token's row is its stem's plus its form's, in the embedding and in the head alike.

    So what is learnt about copying " Paris" also holds for "Paris", and for every other word.
    """

    def __init__(self, ranks: Mapping[bytes, int], seed: int) -> None:
        stems: dict[bytes | int, int] = {}
        keys = [*(token.removeprefix(b" ").lower() for token in ranks), *range(MARKER_IDS)]
        self._stem_of = torch.tensor([stems.setdefault(key, len(stems)) for key in keys])
        forms = [[token[:1] == b" ", token != token.lower()] for token in ranks]
        self._forms_of = torch.tensor(forms + [[False, False]] * MARKER_IDS).float()

        shapes = {
            name: part.shape for name, part in tensor_slices(TEXT).items() if name not in _TABLES
        }
        shapes |= VISION.tensor_shapes() | {"stems": (len(stems), WIDTH), "forms": (2, WIDTH)}
        shapes[PROBE] = (OWNER_COUNT, WIDTH)
        generator = torch.Generator().manual_seed(seed)
        self.trained = {name: _initial(name, shape, generator) for name, shape in shapes.items()}
        for name, tensor in self.trained.items():
            tensor.requires_grad_(not name.endswith("e_score_correction_bias"))

    def tensors(self, quantised: bool = False) -> dict[str, Tensor]:
        tensors = dict(self.trained)
        table = tensors.pop("stems").index_select(0, self._stem_of)
        tensors |= dict.fromkeys(_TABLES, table + self._forms_of @ tensors.pop("forms"))
        # A filter that sums to zero is blind to white paper and to the black padding.
        filters = tensors[PATCH_FILTERS]
        tensors[PATCH_FILTERS] = filters - filters.mean(1, keepdim=True)
        if quantised:
            for matrix in ("w1", "w2", "w3"):
                names = [name for name in tensors if name.endswith(f".{matrix}.weight")]
                joined = rounded(torch.cat([tensors[name] for name in names]))
                tensors |= zip(names, joined.chunk(len(names)), strict=True)
        return tensors


def _initial(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    noise = torch.randn(shape, generator=generator)
    if name.endswith(("A_log", "correction_bias", "res_proj.weight", "pos_emb.weight")):
        return torch.zeros(shape)
    if name.endswith("dt_bias"):  # one head forgets in a few tokens, and another in hundreds
        return torch.linspace(-2.5, -7.5, shape[0])
    if name.endswith("conv1d.weight"):
        return 0.2 * noise + torch.tensor([0, 0, 0, 1])
    if name == "norm.weight":
        return torch.full(shape, 0.3)
    if len(shape) == 1:
        return torch.ones(shape)
    if name in ("stems", "forms"):
        return 0.5 * noise
    if name == PATCH_FILTERS:
        return 0.05 * noise
    writes_residual = name.endswith(("o_proj.weight", "down_proj.weight", "expert_up_proj.weight"))
    return noise * shape[1] ** -0.5 * (0.4 if writes_residual else 1)
