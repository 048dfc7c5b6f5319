from random import Random

import pytest
import torch
import torch.nn.functional as F

from demo import MODEL
from demo.text import dialogues
from demo.training import mxfp4
from demo.training.bpe import learn_ranks
from demo.training.export import export
from demo.training.kda import CHUNK, Convolution, chunked_kda
from demo.training.loss import predict
from demo.training.ops import situ
from demo.training.trainer import Trainer, learn_vocabulary
from k3_kernels.activation import Activation
from k3_kernels.activation.reference import activate
from k3_kernels.formats.mxfp4 import decode
from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kda.reference import kda
from k3_kernels.sequences import Sequences
from k3_plugin.chat.vocabulary import RANKS_FILE, read_ranks
from k3_plugin.serving.standalone import Caches, extend, open_model


@pytest.fixture(scope="module")
def ranks():
    return read_ranks(MODEL / RANKS_FILE)


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_bpe_merges_the_commonest_pair_first():
    assert list(learn_ranks(["aab aab", "ab"], 258))[256:] == [b"ab", b"aab"]


@pytest.mark.exhaustive
def test_the_seed_gives_the_committed_vocabulary(ranks):
    assert learn_vocabulary(0) == ranks


def test_steps_repeat_from_the_seed_or_a_saved_state_and_lower_the_loss(ranks, tmp_path):
    straight, resumed = Trainer(ranks, 0), Trainer(ranks, 0)
    losses = [straight.advance().loss for _ in range(6)]
    straight.save(tmp_path / "state")
    losses += [straight.advance().loss for _ in range(2)]
    assert max(losses[-2:]) < min(losses[:2])

    assert resumed.advance().loss == losses[0] != Trainer(ranks, 1).advance().loss
    resumed.resume(tmp_path / "state")
    assert [resumed.advance().loss for _ in range(2)] == losses[-2:]


def test_training_gives_the_logits_of_its_export_under_the_reference_kernels(ranks, tmp_path):
    trainer, rng = Trainer(ranks, 0), Random(0)
    samples = [trainer.encode(dialogues.reading(rng, length), rng) for length in (20, 60)]
    tensors = {
        name: (tensor + 0.05 * torch.randn_like(tensor)).detach().bfloat16().float()
        for name, tensor in trainer.weights.tensors().items()
    }
    export(tmp_path, tensors, ranks)
    tensors |= {name: mxfp4.rounded(t) for name, t in tensors.items() if ".experts." in name}

    caches = Caches(open_model(tmp_path, torch.float32, "reference"), slots=2)
    logits = extend(caches, {slot: sample.ids for slot, sample in enumerate(samples)})
    wanted = [logits[slot][[at - 1 for at in s.weights]] for slot, s in enumerate(samples)]
    torch.testing.assert_close(
        predict(tensors, samples).logits, torch.cat(wanted), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("bias", [-8, 0, 50], ids=["slow decay", "mixed", "at the bound"])
def test_chunked_kda_agrees_with_the_reference(bias):
    count, heads, size = 2 * CHUNK, 2, 16
    width = heads * size
    inputs = KdaInputs(*(torch.randn(count, n) for n in (width, width, width, width, heads, width)))
    conv, a_log, norm = torch.randn(4, 3 * width), torch.randn(heads), torch.randn(size)
    weights = KdaWeights(conv, a_log, torch.randn(width) + bias, norm, -5.0, 1e-5)
    history, state = torch.zeros(1, 3, 3 * width), torch.zeros(1, heads, size, size)
    cache = KdaCache(history, state, torch.zeros(1, dtype=torch.int32))
    torch.testing.assert_close(
        chunked_kda(inputs, weights, torch.ones(count, 1), torch.tensor([False, True])),
        kda(inputs, weights, cache, Sequences.of([count], [0])),
        atol=1e-3,
        rtol=1e-3,
    )


def test_the_written_out_gradients_are_autograds():
    def gradients(function, *inputs):
        out = function(*inputs)
        return out, torch.autograd.grad(out, inputs, torch.cos(7 * out.detach()))

    gate, up = (20 * torch.randn(2, 50, 8)).requires_grad_().unbind()
    caps = Activation(4, 25)
    torch.testing.assert_close(
        gradients(lambda a, b: situ(a, b, caps), gate, up),
        gradients(lambda a, b: activate(a, b, caps), gate, up),
        atol=1e-3,
        rtol=1e-3,
    )
    window, taps = torch.randn(20, 6, requires_grad=True), torch.randn(4, 6, requires_grad=True)
    torch.testing.assert_close(
        gradients(Convolution.apply, window, taps),
        gradients(lambda x, w: F.conv1d(x.T, w.T[:, None], groups=6).T, window, taps),
    )


def test_mxfp4_packing_round_trips_and_rounds_to_the_nearest_value():
    packed = torch.randint(256, (16, 32), dtype=torch.uint8)
    exact = decode(packed, torch.randint(110, 140, (16, 2), dtype=torch.uint8))
    exact[0] = 0
    assert torch.equal(decode(*mxfp4.encode(exact)), exact)

    weight = torch.randn(16, 32)
    packed, scales = mxfp4.encode(weight)
    choices = torch.stack([decode(torch.full_like(packed, 17 * n), scales) for n in range(16)])
    assert torch.equal((decode(packed, scales) - weight).abs(), (choices - weight).abs().amin(0))
