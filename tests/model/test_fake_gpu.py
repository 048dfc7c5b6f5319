"""The code that only a GPU reaches, at K3's widths, on a fake GPU that is not number 0."""

import pytest
import torch

from benchmarks.make_slice import slice_config, write_slice
from k3_kernels.kda.replay import Replay
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Collectives, GroupRank, Placement
from k3_plugin.model.taps import Taps
from k3_plugin.serving.loading import load_model
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.standalone import Caches, StandaloneStep
from k3_plugin.serving.vision import Vision, load_image_encoder
from tests import checkpoints, k31
from tests.checkpoints import TINY

pytest.importorskip("triton")

from tests.fake_gpu import DEVICE, MisplacedError, SynchronisedError, fake_gpu

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(torch.cuda.is_available(), reason="fakes a GPU where there is none"),
]

K31_INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_num_heads": 32}
CONTEXT = 2**19


@pytest.fixture
def gpu():
    with fake_gpu() as gpu:
        yield gpu


@pytest.fixture
def load(gpu, tmp_path):
    """Loads the last rank of some layers. Of the slice's four, the last has MLA."""

    def load_rank(layers, ranks=1, expert_groups=1, sparse=False):
        raw = slice_config(experts=32)
        raw["text_config"].update(moe_intermediate_size=32 * ranks, routed_expert_hidden_size=256)
        raw = k31.as_k31(raw, **K31_INDEXER) if sparse else raw
        write_slice(tmp_path, raw, random=False)
        placement = Placement(layers, GroupRank(ranks - 1, ranks), expert_groups)
        collectives = Collectives(torch.clone, lambda x: x.repeat(1, ranks))
        config, dtype = K3Config.from_dict(raw), torch.bfloat16
        return load_model(tmp_path, config, gpu.kernels(), DEVICE, dtype, placement, collectives)

    return load_rank


def step_of(model, new, past, numerics=None):
    caches = Caches(model, len(new), CONTEXT, numerics)
    caches.lengths = list(past)
    return caches.advance(dict(enumerate(new)))


def activations(model, tokens):
    return torch.empty(tokens, model.config.hidden_size, dtype=model.dtype, device=DEVICE)


def forward(model, step, tokens, taps=None):
    ids = torch.zeros(tokens, dtype=torch.int64, device=DEVICE)
    return model.head(model(model.embed(ids), step, taps))


@pytest.mark.parametrize(
    ("ranks", "sparse", "numerics"),
    [(1, False, Numerics()), (8, True, Numerics(bf16_state=True, fp8_pages=True))],
    ids=["K3", "K3.1 on 8 ranks with smaller caches"],
)
@pytest.mark.exhaustive_with(ranks=1)
def test_no_step_waits_for_the_gpu_or_leaves_it(gpu, load, ranks, sparse, numerics):
    model = load(range(4), ranks, sparse=sparse)
    for new in ([1, 1, 1], [1, 600, 40]):
        step = step_of(model, new, [9000, 70, 0], numerics)
        with gpu.capturing():
            logits = forward(model, step, sum(new), Taps([1], mixed=True))
        assert (logits.shape, logits.dtype) == ((sum(new), 8192), torch.float32)
    launched = {launch.kernel for launch in gpu.launches}
    assert launched >= {"_decode", "scan_chunks", "_attend_split", "multiply_tiles"}
    assert ("_pick" if sparse else "attend_window") in launched


def test_drafts_are_verified_and_committed_with_no_wait(gpu, load):
    model = load(range(1))
    plain = step_of(model, [1, 4, 3], [5, 6, 7])
    gpu.transfers.clear()
    replay = Replay([1, 4, 3], [1, 2], plain.sequences)

    class DraftedStep(StandaloneStep):
        def replay(self, layer):
            return replay

    model(activations(model, 8), DraftedStep(plain.caches, plain.sequences, plain.slots))
    replay.commit(torch.ones(2, dtype=torch.int32, device=DEVICE))
    assert len(gpu.launched("scan_chunks")) == 2
    assert not any(copy.waits for copy in gpu.transfers)


@pytest.mark.exhaustive
def test_an_image_is_encoded_on_the_gpu(gpu):
    raw = checkpoints.read_config()
    config, tower = K3Config.from_dict(raw), Vision.read(TINY, raw).config
    model = load_model(TINY, config, gpu.kernels(), DEVICE, torch.bfloat16, Placement(range(1)))
    patches = torch.zeros(24, 3, tower.patch_size, tower.patch_size, dtype=torch.uint8)
    rows = load_image_encoder(TINY, tower, model)(patches, (4, 6))
    assert (rows.shape, rows.device) == ((6, config.hidden_size), DEVICE)


def test_expert_parallelism_does_not_change_the_tiles(gpu, load):
    """With 16 tokens an expert gets 8 on average, however many ranks hold the other experts."""
    tiles = []
    for expert_groups in (1, 8):
        model = load(range(1, 2), 8, expert_groups)
        model.layers[0][1](activations(model, 16))
        tiles.append(gpu.launched("multiply_tiles")[-1].arguments["TILE"])
    assert tiles == [16, 16]


@pytest.mark.parametrize(("sparse", "kernel"), [(False, "_expand_window"), (True, "_rank_keys")])
@pytest.mark.parametrize("decodes_last", [False, True], ids=["as in vLLM", "as in SGLang"])
@pytest.mark.exhaustive_with(sparse=True, decodes_last=False)
@pytest.mark.exhaustive_with(sparse=False, decodes_last=True)
def test_a_long_conversation_adds_no_work_to_a_prefill(gpu, load, sparse, kernel, decodes_last):
    model, order = load(range(3, 4), 8, sparse=sparse), -1 if decodes_last else 1

    def grids(conversation):
        step = step_of(model, [1, 600, 300][::order], [conversation, 3000, 0][::order])
        gpu.launches.clear()
        model.layers[0][0](activations(model, 901), step)
        return [launch.grid[0] for launch in gpu.launched(kernel)]

    assert grids(conversation=CONTEXT - 1) == grids(conversation=3000) != []


@pytest.mark.parametrize(
    ("layer", "sparse"), [(0, False), (3, False), (3, True)], ids=["KDA", "MLA", "sparse MLA"]
)
@pytest.mark.parametrize("ranks", [1, pytest.param(16, marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive_with(sparse=True)
def test_the_memory_profile_covers_attention(gpu, load, layer, sparse, ranks):
    """A host sizes its cache by the peak of a pass with no step, at its largest count of tokens."""
    model = load(range(layer, layer + 1), ranks, sparse=sparse)
    attention, x = model.layers[0][0], activations(model, 2048)
    batches = [([2048], [100_000]), ([1] * 1000 + [1048], [0] * 1001), ([2] * 1024, [0] * 1024)]
    steps = [step_of(model, new, past) for new, past in batches]
    needed = max(gpu.peak_of(lambda step=step: attention(x, step)) for step in steps)
    assert needed <= gpu.peak_of(lambda: attention(x, None)) <= 2 * needed


@pytest.mark.parametrize("place", ["cpu", "cuda:0"])
def test_the_fake_finds_a_misplaced_tensor(gpu, place):
    x, kernels = torch.empty(1, 8, device=DEVICE), gpu.kernels()
    for use in (lambda weight: kernels.rms_norm(x, weight, 1e-5), x.add):
        with pytest.raises(MisplacedError, match=f"on {place}"):
            use(torch.empty(8, device=place))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.tolist(),
        lambda x: int(x[0]),
        torch.Tensor.cpu,
        torch.nonzero,
        lambda x: x[x > 0],
    ],
)
def test_the_fake_finds_a_read_that_waits(gpu, read):
    lengths = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    with pytest.raises(SynchronisedError), gpu.capturing():
        read(lengths)
