"""The whole model, or one pipeline stage of it."""

from torch import Tensor

from k3_plugin.model.attn_res import read_sites
from k3_plugin.model.kda import Kda
from k3_plugin.model.mla import Mla
from k3_plugin.model.moe import Mlp, Moe, guess_ahead
from k3_plugin.model.source import Source
from k3_plugin.model.step import Residual, Step
from k3_plugin.model.taps import Taps
from k3_plugin.model.vocabulary import Embedding, Head


class K3Model:
    """Runs a stage's layers. Only the first stage has `embed`, and only the last has `head`."""

    def __init__(self, source: Source) -> None:
        self.config = config = source.config
        self.placement = source.placement
        self.kernels = source.kernels
        self.device, self.dtype = source.device, source.dtype
        self.maps_weights = source.maps_weights
        self.is_first = self.placement.layers.start == 0
        self.is_last = self.placement.layers.stop == config.num_layers

        if self.is_first:
            self.embed = Embedding(source)
        self.sites = read_sites(source)
        self.layers = [_read_layer(source, layer) for layer in self.placement.layers]
        guess_ahead([layer for _, layer in self.layers], self.sites.norm_weights[1::2])
        if self.is_last:
            self.head = Head(source)

    def __call__(
        self, inputs: Tensor | Residual, step: Step | None, taps: Taps | None = None
    ) -> Tensor | Residual:
        """Runs the layers on embeddings or the previous stage's residual, which it may overwrite.

        The last stage returns the input of `head`, and the others a residual. With no `step`,
        attention is skipped, and only allocates the most that it could need: hosts measure the
        model's memory that way, before any cache exists.
        """
        running_sum = inputs.running_sum if isinstance(inputs, Residual) else inputs
        tokens, width = running_sum.shape
        bank = running_sum.new_empty(tokens, self.sites.banked[-1], width)
        if isinstance(inputs, Residual):
            bank[:, : self.sites.banked_before] = inputs.bank

        stream = self.kernels.residual_stream(self.sites, running_sum, bank)
        delta = None
        for index, (attention, feed_forward) in enumerate(self.layers):
            delta = attention(stream.mix(2 * index, delta), step)
            delta = feed_forward(stream.mix(2 * index + 1, delta))
            if taps and self.placement.layers[index] in taps.layers:
                taps.record(self.sites, 2 * index + 2, Residual(running_sum + delta, bank))

        if self.is_last:
            return stream.mix(2 * len(self.layers), delta)
        assert delta is not None
        return Residual(running_sum + delta, bank)


def _read_layer(source: Source, layer: int) -> tuple[Kda | Mla, Mlp | Moe]:
    source = source.under(f"layers.{layer}")
    attention = (Kda if layer in source.config.kda_layers else Mla)(
        source.under("self_attn"), layer
    )
    if moe := source.config.moe_at(layer):
        return attention, Moe(source.under("block_sparse_moe"), moe)
    return attention, Mlp(source.under("mlp"))
