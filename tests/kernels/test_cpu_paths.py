"""Each instruction set against the oracles, at sizes on both sides of every blocking threshold."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from k3_kernels.activation import Activation
from k3_kernels.experts import Expert, Matrix
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.routing import Routing
from tests.kernels import oracles, test_experts
from tests.kernels.checks import assert_close, exact, int32, random
from tests.kernels.test_attn_res import check_stream
from tests.kernels.test_experts import SITU, dense, random_matrix
from tests.kernels.test_kda import Layer
from tests.kernels.test_mla import REAL, SMALL, check_step

pytestmark = pytest.mark.cpu_kernels

CPU = torch.device("cpu")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
quick = settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def kernels(isa_kernels):
    return isa_kernels


def check_linear(kernels, dtype, weight_dtype, tokens, outputs, inputs):
    x = random(tokens, inputs, device=CPU, dtype=dtype)
    weight = random(outputs, inputs, device=CPU, dtype=weight_dtype)
    # A lone sum may cancel to nearly nothing, so the error is judged beside a typical one.
    typical = torch.full((tokens, 1), inputs**0.5)
    actual, expected = kernels.linear(x, weight, torch.float32), exact(x) @ exact(weight).T
    assert_close(torch.cat([actual, typical], 1), torch.cat([expected, typical], 1), torch.float32)


def random_experts(form, count, width, inner):
    shapes = [(inner, width), (inner, width), (width, inner)]
    return [Expert(*(random_matrix(form, *shape) for shape in shapes)) for _ in range(count)]


def check_experts(kernels, dtype, experts, ids):
    x = random(len(ids), len(experts[0].down.values), device=CPU, dtype=dtype)
    weights = torch.rand(ids.shape)
    out = kernels.run_experts(x, kernels.pack_experts(experts, CPU), ids.int(), weights, SITU)
    expected = torch.zeros_like(exact(x))
    for index, expert in enumerate(experts):
        gate, up, down = map(dense, expert)
        hidden = oracles.activation(exact(x) @ gate.T, exact(x) @ up.T, 4.0, 25.0)
        expected += (weights * (ids == index)).sum(1, keepdim=True) * (hidden @ down.T)
    assert_close(out, expected, dtype)


def check_kda(kernels, dtype, count, snapshot_after, **shape):
    layer = Layer(kernels, CPU, dtype, **shape)
    prompt = layer.tokens(count + 2)
    expected, after = oracles.kda(prompt, layer.weights)
    layer.step([(prompt, 0, 2, 1)])
    (out,) = layer.step([(prompt, 2, count + 2, 1)], [(snapshot_after, 4)])
    assert_close(out, expected[2:], dtype)
    layer.assert_slot(1, after[-1])
    layer.assert_slot(4, after[1 + snapshot_after])


# Bands of 1 to 6; the change of method at 20; half and whole panels; batches of 320.
@pytest.mark.parametrize("tokens", [*range(1, 22), 24, 25, 32, 33, 48, 49, 320, 321, 700])
def test_linear_over_token_counts(kernels, dtype, tokens):
    check_linear(kernels, dtype, dtype, tokens, 29, 545)


@pytest.mark.parametrize("tokens", [1, 7, 40])
def test_linear_over_row_blocks_and_depths(kernels, tokens):
    for outputs in (11, 12, 13, 143, 144, 145, 289, 1000):
        check_linear(kernels, torch.bfloat16, torch.bfloat16, tokens, outputs, 130)
    for inputs in (31, 32, 33, 127, 128, 129, 256, 257, 512, 513, 4096, 4097, 4129, 9000):
        for dtype in (torch.float32, torch.bfloat16):
            check_linear(kernels, dtype, torch.bfloat16, tokens, 14, inputs)


@quick
@given(DTYPES, DTYPES, st.integers(1, 70), st.integers(1, 330), st.integers(1, 700))
def test_linear_on_any_shape(kernels, dtype, weight_dtype, tokens, outputs, inputs):
    check_linear(kernels, dtype, weight_dtype, tokens, outputs, inputs)


@pytest.mark.parametrize("tokens", [2, 30])
def test_weights_may_start_at_any_byte(kernels, dtype, tokens):
    x, weight = torch.randn(tokens, 70).to(dtype), torch.randn(13, 70).to(dtype)
    shifted = bytearray(1) + weight.view(torch.uint8).numpy().tobytes()
    mapped = torch.frombuffer(shifted, dtype=dtype, offset=1).view(weight.shape)
    assert mapped.data_ptr() % 2 == 1
    assert torch.equal(kernels.linear(x, mapped), kernels.linear(x, weight))


@pytest.mark.parametrize(
    "form", ["mxfp4", torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.exhaustive)]
)
def test_experts_with_every_load_and_several_waves(kernels, dtype, form):
    loads = torch.tensor([1, 2, 0, 3, 4, 5, 6, 7, 12, 13, 20, 21, 33, 320, 321, 700])
    ids = torch.arange(len(loads)).repeat_interleave(loads)
    ids = ids[torch.randperm(len(ids))].view(-1, 2)
    check_experts(kernels, dtype, random_experts(form, len(loads), 288, 160), ids)


@quick
@given(DTYPES, st.integers(1, 60), st.integers(1, 20), st.integers(1, 20), st.integers(1, 4))
def test_mxfp4_experts_on_any_shape(kernels, dtype, tokens, width, inner, top_k):
    ids = torch.randint(-1, 4, (tokens, top_k))
    check_experts(kernels, dtype, random_experts("mxfp4", 3, 32 * width, 32 * inner), ids)


@pytest.mark.parametrize("tokens", [1, 4, 32])
def test_every_mxfp4_code_and_scale_is_exact(kernels, dtype, tokens):
    ones = torch.zeros(32, 16, dtype=torch.uint8)
    ones[torch.arange(32), torch.arange(32) // 2] = torch.tensor([0x02, 0x20] * 16).byte()
    identity = Matrix(ones.repeat(1, 128), torch.full((32, 128), 127, dtype=torch.uint8), MXFP4)
    # Row r holds every code, starting from r mod 16, under the scale r div 16.
    codes = (torch.arange(4096)[:, None] + torch.arange(32) * 3 // 2) % 16
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
    scales = (torch.arange(4096)[:, None] // 16).byte()
    experts = kernels.pack_experts([Expert(identity, identity, Matrix(packed, scales, MXFP4))], CPU)

    def decoded(x):
        ids, weights = int32([[0]] * len(x), CPU), torch.full((len(x), 1), 2.0**-10)
        return kernels.run_experts(x, experts, ids, weights, Activation())

    # sigmoid(32) is 1 in fp32, so one hidden value is 2**10. That overflows the largest scales.
    out = torch.cat([decoded(x) for x in (32 * torch.eye(32, 4096).to(dtype)).split(tokens)]).T
    finite, expected = scales[:, 0] <= 242, oracles.mxfp4(packed, scales)
    if dtype == torch.bfloat16 and "avx512bf16" in kernels.description:
        expected[expected.abs() < 2.0**-126] = 0  # the instruction reads a denormal as zero
    assert torch.equal(out[finite].double(), expected[finite])
    assert out[scales[:, 0] == 255].isnan().all()


@pytest.mark.parametrize(
    ("count", "routing"),
    [(896, Routing(16)), (5, Routing(5, 2.4, False)), (21, Routing(4, groups=7, top_groups=3))],
)
def test_routing(kernels, count, routing):
    test_experts.test_routing(kernels, CPU, count, routing)
    logits = torch.randn(2, count).index_put(
        (torch.tensor(1), torch.tensor(3)), torch.tensor(torch.nan)
    )
    ids, weights = kernels.route(logits, torch.zeros(count), routing)
    assert weights.isnan().any(1).tolist() == [False, True]
    assert len(set(ids[1].tolist()) & set(range(count))) == routing.top_k


@pytest.mark.parametrize("caps", [(4.0, 25.0), (None, None)])
def test_activation_is_accurate_for_each_element(kernels, caps):
    sizes = torch.logspace(-12, 1.9, 20_001)
    gate = torch.stack([sizes, -sizes])
    out = kernels.activate(gate, gate.flip(1), Activation(*caps))
    expected = oracles.activation(gate, gate.flip(1), *caps)
    assert ((out - expected).abs() <= 1e-6 * expected.abs() + 2.0**-126).all()


def test_bf16_is_rounded_to_nearest_even(kernels):
    upper = torch.arange(0x3F00, 0x4100, dtype=torch.int32)[:, None] << 16
    values = (upper + torch.tensor([0, 0x7FFF, 0x8000, 0x8001])).int().view(torch.float32)
    values = torch.cat([values.flatten(), torch.tensor([torch.inf, -3.4e38])])
    out = kernels.linear(torch.ones(1, 1), values[:, None], torch.bfloat16)
    assert torch.equal(out[0], values.bfloat16())


@quick
@given(DTYPES, st.integers(1, 90), st.integers(1, 1100))
def test_rowwise_ops_on_any_shape(kernels, dtype, tokens, width):
    x, y = (random(tokens, width, device=CPU, dtype=dtype) for _ in range(2))
    weight = torch.randn(width)
    assert_close(kernels.rms_norm(x, weight, 1e-5), oracles.norm(x, weight, 1e-5), dtype)
    assert_close(kernels.activate(x, y, SITU), oracles.activation(x, y, 4.0, 25.0), dtype)


@quick
@given(DTYPES, st.lists(st.booleans(), min_size=1, max_size=5), st.integers(1, 60), st.data())
def test_attn_res_on_any_shape(kernels, dtype, appends, tokens, data):
    width, banked = data.draw(st.integers(8, 600)), data.draw(st.integers(0, 9))
    check_stream(kernels.residual_stream, CPU, dtype, appends, tokens, width, banked)


@pytest.mark.parametrize("width", [40, 203])
def test_attn_res_gives_the_same_bits_on_any_schedule(kernels, dtype, monkeypatch, width):
    def run(room):
        monkeypatch.setattr(
            "k3_kernels.attn_res.cpu._MAX_SUMMARY_BYTES", room * 5 * (width + 16) * 4
        )
        torch.manual_seed(0)
        outputs, served = [], []

        class Recorded(kernels.residual_stream):
            def mix(self, site, delta):
                served.append(site in self.summarized)
                outputs.append(super().mix(site, delta))
                return outputs[-1]

        appends = [site in (1, 7, 10, 11) for site in range(16)]
        check_stream(Recorded, CPU, dtype, appends, 5, width, banked_before=2)
        return torch.stack(outputs), sum(served)

    outputs, served = zip(*map(run, range(5)), strict=True)
    assert served == (0, 6, 8, 9, 9)
    assert all(torch.equal(out, outputs[0]) for out in outputs)


@pytest.mark.parametrize(("count", "snapshot_after"), [(1, 1), (16, 16), (17, 16), (50, 17)])
@pytest.mark.parametrize("bound", [-5.0, None])
def test_kda_over_chunks_and_bands(kernels, dtype, count, snapshot_after, bound):
    check_kda(kernels, dtype, count, snapshot_after, heads=3, key=128, value=70, bound=bound)


@quick
@given(DTYPES, st.integers(1, 40), st.integers(3, 70), st.integers(3, 70), st.integers(1, 6))
def test_kda_on_any_shape(kernels, dtype, count, key, value, taps):
    check_kda(kernels, dtype, count, (count + 1) // 2, key=key, value=value, taps=taps)


def test_kda_flushes_denormals_and_puts_the_mode_back(kernels):
    layer = Layer(kernels, CPU, torch.float32)
    x = layer.tokens(19)
    layer.step([(x, 0, 1, 0)])
    # With beta at 0, the state shrinks by e**-5 a token, and ends up below the normal range.
    layer.step([(x._replace(beta=x.beta - 200, decay=x.decay + 99), 1, 19, 0)])
    assert (layer.state[0] == 0).all()
    assert torch.tensor(1e-39) * 2 > 0


@pytest.mark.parametrize("heads", [1, 8, 9, 17, 48, 49, 65, 96])
def test_mla_over_head_groups(kernels, dtype, heads):
    check_step(kernels, CPU, dtype, SMALL | {"heads": heads}, [1, 3], [95, 95], 16)


@pytest.mark.parametrize("new", [5, 13, 20, 21, 96, 97, 200])
def test_mla_over_token_chunks(kernels, new):
    check_step(kernels, CPU, torch.float32, SMALL | {"value": 150}, [new], [3], 5)


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=pytest.mark.exhaustive), 5, 24])
def test_mla_splits_a_long_context(kernels, dtype, set_threads, threads):
    set_threads(threads)
    check_step(kernels, CPU, dtype, REAL, [1, 1, 1], [767, 768, 2000], 64)
    check_step(kernels, CPU, dtype, SMALL, [1], [16_000], 64)


@quick
@given(DTYPES, st.lists(st.integers(1, 50), min_size=4, max_size=4), st.integers(0, 9), st.data())
def test_mla_on_any_shape(kernels, dtype, sizes, rope, data):
    heads, nope, value, rank = sizes
    shape = {"heads": heads, "nope": nope, "rope": rope, "value": value + 3, "rank": rank}
    new = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    past = [data.draw(st.integers(0, 500)) for _ in new]
    check_step(kernels, CPU, dtype, shape, new, past, data.draw(st.integers(1, 40)))


@pytest.mark.parametrize("tokens", [7, 90])
def test_products_depend_on_neither_threads_nor_batch_mates(kernels, dtype, set_threads, tokens):
    x, weight = torch.randn(tokens, 608).to(dtype), torch.randn(401, 608).bfloat16()
    experts = kernels.pack_experts(random_experts("mxfp4", 3, 608, 192), CPU)
    ids, weights = torch.rand(tokens, 3).argsort(1).int(), torch.rand(tokens, 3)

    def run(rows):
        routed = kernels.run_experts(x[rows], experts, ids[rows], weights[rows], SITU)
        return torch.cat([kernels.linear(x[rows], weight, torch.float32), routed], 1)

    together = run(slice(None))
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        assert torch.equal(run(slice(None)), together)
    for rows in (slice(2, 2 + tokens // 4), slice(tokens // 3, None)):
        assert torch.equal(run(rows), together[rows])


def test_kda_depends_on_neither_threads_nor_chunking(kernels, dtype, set_threads):
    layer = Layer(kernels, CPU, dtype, heads=5, key=40, value=36)
    x = layer.tokens(45)
    set_threads(1)
    (whole,) = layer.step([(x, 0, 45, 0)])
    set_threads(3)
    pieces = [layer.step([(x, *cut, 1)])[0] for cut in [(0, 1), (1, 20), (20, 21), (21, 45)]]
    assert torch.equal(torch.cat(pieces), whole)
    assert torch.equal(layer.state[0], layer.state[1])
