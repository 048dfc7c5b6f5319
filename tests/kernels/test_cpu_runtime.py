"""Loading the library, choosing its path, and what it does with bad or very large arguments."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from k3_kernels import cpu_runtime
from k3_kernels.attn_res import Sites
from k3_kernels.experts import Expert, Matrix
from k3_kernels.kda import KdaCache
from k3_kernels.kernel_set import KernelsUnavailableError, load_kernels
from k3_kernels.linear import cpu as cpu_linear
from k3_kernels.mla import MlaCache
from k3_kernels.routing import Routing
from k3_kernels.sequences import Sequences
from tests.kernels import oracles
from tests.kernels.checks import assert_close, exact, int32
from tests.kernels.test_experts import SITU, random_matrix
from tests.kernels.test_kda import Layer

pytestmark = pytest.mark.cpu_kernels

CPU = torch.device("cpu")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.delenv("K3_CPU_ISA", raising=False)
    return load_kernels("cpu", CPU)


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@linux
def test_auto_picks_the_fastest_set_that_the_cpu_has(kernels):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    wide = [("avx512", {"avx512f"}), ("avx512bf16", {"avx512_bf16", "avx512bw"})]
    if "AuthenticAMD" in flags:
        wide.reverse()
    needs = [*wide, ("avx2", {"avx2", "fma"}), ("portable", set())]
    expected = [name for name, needed in needs if needed <= flags]
    assert cpu_runtime.supported_isas() == expected
    assert kernels.description.startswith(f"cpu ({expected[0]}, {torch.get_num_threads()} thread")


def test_the_setting_changes_the_code_that_runs(kernels, monkeypatch):
    # Each set sums in its own order, which leaves its mark on the last bits.
    x, weight = torch.randn(1, 500).bfloat16(), torch.randn(50, 500).bfloat16()

    def bits(isa):
        monkeypatch.setenv("K3_CPU_ISA", isa)
        return kernels.linear(x, weight, torch.float32).numpy().tobytes()

    supported = cpu_runtime.supported_isas()
    assert len(set(map(bits, supported))) == len(supported)
    assert bits("auto") == bits(supported[0])


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("K3_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match="K3_CPU_ISA is 'sse9'"):
        cpu_runtime.describe(CPU)


def test_a_set_that_the_cpu_lacks_is_refused(monkeypatch):
    only_portable = {"portable": cpu_runtime._instruction_sets()["portable"]}
    monkeypatch.setattr(cpu_runtime, "_instruction_sets", lambda: only_portable)
    monkeypatch.setenv("K3_CPU_ISA", "avx2")
    with pytest.raises(ValueError, match=r"K3_CPU_ISA is 'avx2'.*cannot run.*auto, portable"):
        cpu_runtime.describe(CPU)


def test_other_devices_are_refused():
    with pytest.raises(KernelsUnavailableError, match="cannot run on cuda"):
        cpu_runtime.describe(torch.device("cuda"))


@pytest.mark.parametrize(("content", "remedy"), [(None, "Install g++"), (b"x", "Reinstall")])
def test_a_missing_or_broken_library_gives_a_remedy(monkeypatch, tmp_path, content, remedy):
    if content:
        (tmp_path / "libk3_cpu.so").write_bytes(content)
    monkeypatch.setattr("k3_kernels.__path__", [str(tmp_path)])
    with pytest.raises(KernelsUnavailableError, match=re.escape(remedy)):
        cpu_runtime._library.__wrapped__()


def test_a_library_built_from_other_sources_is_refused():
    with pytest.raises(KernelsUnavailableError, match="reinstall"):
        cpu_runtime.launch("linear", torch.ones(1, 1))


@linux
def test_the_kernels_run_on_the_threads_that_torch_has():
    report = run_python("""
import os, re, torch
from k3_kernels.linear.cpu import linear
torch.set_num_threads(3)
x = torch.ones(1000, 1000)
x.add_(1)
before = set(os.listdir("/proc/self/task"))
linear(x[:1], x)
runtimes = set(re.findall(r"/\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read()))
print(len(runtimes), set(os.listdir("/proc/self/task")) == before)
""")
    assert report.split() == ["1", "True"]


@linux
def test_mla_takes_no_more_memory_for_a_longer_context():
    report = run_python("""
import re, torch
from k3_kernels.mla import MlaCache
from k3_kernels.mla.cpu import mla
from k3_kernels.sequences import Sequences
torch.set_num_threads(2)
# One page serves every position, so the cache itself does not grow.
cache = MlaCache(torch.ones(1, 128, 576), torch.zeros(1, 256, dtype=torch.int32))
query, latent, kv_b = torch.ones(9, 48, 80), torch.ones(9, 576), torch.ones(48, 32, 512)
for past in (3_000, 32_000):
    for new in (1, 9):
        mla(query[:new], latent[:new], kv_b, None, cache, Sequences.of([new], [past]))
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
""")
    short, long = map(int, report.split())
    assert long - short < 1024  # KB; a score for each head and key would take 6,000


@pytest.mark.usefixtures("onednn_is_faster")
def test_only_large_bf16_products_go_to_onednn(kernels, monkeypatch):
    launches, launch = [], cpu_linear._linear
    monkeypatch.setattr(cpu_linear, "_linear", lambda *args: launches.append(launch(*args)))

    def ran_ours(x, weight, out_dtype=None):
        launches.clear()
        out = kernels.linear(x, weight, out_dtype)
        assert_close(out, exact(x) @ exact(weight).T, out.dtype)
        return bool(launches)

    x, weight = torch.randn(40, 64).bfloat16(), torch.randn(30, 64).bfloat16()
    assert not ran_ours(x, weight)
    assert ran_ours(x[:4], weight)
    assert ran_ours(x, weight, torch.float32)
    assert ran_ours(x[:, :50], weight[:, :50])
    monkeypatch.setenv("K3_CPU_ISA", "portable")
    assert ran_ours(x, weight)


def test_onednn_is_left_out_where_our_kernels_use_bf16_instructions(kernels):
    if cpu_runtime.supported_isas()[0] != "avx512bf16":
        pytest.skip("auto does not pick avx512bf16 on this CPU")
    assert cpu_runtime._has_bf16_products()
    assert not cpu_runtime.prefers_onednn()


@pytest.mark.parametrize("paired", [False, True])
def test_the_probes_of_the_machine_do_all_the_work_that_they_count(isa_kernels, paired):
    x, out = torch.randint(9, (3, 1000)).float(), torch.empty(3)
    cpu_runtime.launch("read_limit", out, x)
    assert torch.equal(out, x.sum(1))
    cpu_runtime.launch("fma_limit", out, 768 * 50, 1.0, paired)
    assert out.tolist() == [768 * 50] * 3


def far_apart(values):
    """A copy whose last row starts past element 2**31. Untouched pages are never backed."""
    stride = 2**31 // (len(values) - 1) + 1
    strides = (stride, *values.stride()[1:])
    return torch.empty_strided(values.shape, strides, dtype=values.dtype).copy_(values)


@pytest.mark.parametrize("tokens", [3, 30])
def test_m6_rows_past_2_to_the_31(kernels, tokens):
    x, weight = torch.randn(tokens, 64).bfloat16(), torch.randn(5, 64).bfloat16()
    out = kernels.linear(far_apart(x), far_apart(weight), torch.float32)
    assert torch.equal(out, kernels.linear(x, weight, torch.float32))

    matrix = random_matrix("mxfp4", 64, 64).map(torch.Tensor.contiguous)
    ids, weights = torch.zeros(tokens, 1).int(), torch.ones(tokens, 1)
    sites = Sites(torch.randn(1, 64), torch.ones(1, 64), (False,), 1e-5, banked_before=1)

    def run(place):
        experts = kernels.pack_experts([Expert(*[matrix.map(place)] * 3)], CPU)
        stream = kernels.residual_stream(sites, place(x), place(x.flip(0)[:, None]))
        return torch.cat(
            [kernels.run_experts(place(x), experts, ids, weights, SITU), stream.mix(0, x)]
        )

    assert torch.equal(run(far_apart), run(torch.clone))


def test_m6_a_slot_past_2_to_the_31(kernels):
    layer = Layer(kernels, CPU, torch.bfloat16)
    layer.state, layer.history = far_apart(layer.state), far_apart(layer.history.contiguous())
    x = layer.tokens(9)
    expected, after = oracles.kda(x, layer.weights)
    layer.step([(x, 0, 4, 8)])
    assert_close(layer.step([(x, 4, 9, 8)])[0], expected[4:], torch.bfloat16)
    layer.assert_slot(8, after[-1])


def mla_arguments(pages=3, table=((0, 2),), new=5):
    query, latent = torch.randn(5, 2, 10).bfloat16(), torch.randn(5, 16).bfloat16()
    cache = MlaCache(torch.empty(pages, 4, 16, dtype=torch.bfloat16), int32(table, CPU))
    return [query, latent, torch.randn(2, 15, 12) / 4, None, cache, Sequences.of([new], [0])]


def test_m6_a_page_past_2_to_the_31(kernels):
    arguments = mla_arguments(pages=2**25 + 2, table=[[2**25 + 1, 2**25]])
    assert_close(kernels.mla(*arguments), oracles.mla(*arguments[:4], nope=6), torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": [[0, 3]]}, "page of sequence 0 is 3"),
        ({"table": [[0, -1]]}, "page of sequence 0 is -1"),
        ({"table": [[0]]}, "length of sequence 0 is 5"),
        ({"table": [[0, 1]] * 2}, "page_table has shape"),
        ({"new": 6}, "end of sequence 0 is 6"),
    ],
)
def test_mla_refuses_bad_indices_before_it_writes(kernels, change, message):
    arguments = mla_arguments(**change)
    pages = arguments[4].pages.zero_()
    with pytest.raises(ValueError, match=message):
        kernels.mla(*arguments)
    assert not pages.any()


@pytest.mark.parametrize(
    ("slot", "snapshot", "length", "message"),
    [
        (9, (0, 0), 4, "slot of sequence 0 is 9"),
        (0, (2, 9), 4, "snapshot slot of sequence 0 is 9"),
        (0, (2, -1), 4, "snapshot slot of sequence 0 is -1"),
        (0, (5, 1), 4, "snapshot position of sequence 0 is 5"),
        (0, (0, 0), 3, "length of sequence 0 is 3"),
    ],
)
def test_kda_refuses_bad_indices_before_it_writes(kernels, slot, snapshot, length, message):
    layer = Layer(kernels, CPU, torch.float32)
    cache = KdaCache(layer.history, layer.state, *(int32([n], CPU) for n in (slot, *snapshot)))
    sequences = replace(Sequences.of([4], [0]), lengths=int32([length], CPU))
    with pytest.raises(ValueError, match=message):
        kernels.kda(layer.tokens(4), layer.weights, cache, sequences)
    assert layer.untouched_slots() == list(range(9))


def test_tensors_that_a_kernel_would_misread_are_refused(kernels):
    x, ids = torch.ones(4, 32), torch.zeros(4, 1, dtype=torch.int32)
    plain, packed = Matrix(torch.ones(32, 32)), random_matrix("mxfp4", 32, 32)
    experts = kernels.pack_experts([Expert(plain, plain, plain)], CPU)
    sites = Sites(x[:1], x[:1], (True,), 1e-5)
    layer = Layer(kernels, CPU, torch.float32)
    cache = KdaCache(layer.history, layer.state, int32([0], CPU))
    query, latent, kv_b, *rest = mla_arguments()

    def pack(*matrices):
        return kernels.pack_experts([Expert(*matrices)], CPU)

    def kda(**change):
        kernels.kda(
            layer.tokens(4), layer.weights, replace(cache, **change), Sequences.of([4], [0])
        )

    for message, call in {
        "weight has shape": lambda: kernels.linear(x, x[:, :31]),
        "weight has strides": lambda: kernels.linear(x, plain.values.T),
        "weight is on meta": lambda: kernels.linear(x, x.to("meta")),
        "x is torch.float16": lambda: kernels.linear(x.half(), x),
        "out_dtype is": lambda: kernels.linear(x, x, torch.float16),
        "weight is torch.bfloat16": lambda: kernels.rms_norm(x, x[0].bfloat16(), 1e-5),
        "up has shape": lambda: kernels.activate(x, x[:3], SITU),
        "bank has shape": lambda: kernels.residual_stream(sites, x, torch.ones(4, 0, 32)),
        "site is -1": lambda: kernels.residual_stream(sites, x, x[:, None]).mix(-1, None),
        "delta has shape": lambda: kernels.residual_stream(sites, x, x[:, None]).mix(0, x[:1]),
        "up has shape .4, 32": lambda: pack(plain, Matrix(x), plain),
        "up must be MXFP4": lambda: pack(packed, plain, packed),
        "has scales, but no format": lambda: pack(plain, plain, packed._replace(format=None)),
        "up scales has shape": lambda: pack(packed, packed._replace(scales=packed.values), packed),
        "ids is torch.int64": lambda: kernels.run_experts(x, experts, ids.long(), x[:, :1], SITU),
        "bias has shape": lambda: kernels.route(x, x[0, :5], Routing(2)),
        "top_k is 33": lambda: kernels.route(x, x[0], Routing(33)),
        "cut to 2 of 5 groups": lambda: kernels.route(x, x[0], Routing(2, groups=5, top_groups=2)),
        "weights has shape": lambda: kernels.run_experts(x, experts, ids, x, SITU),
        "state has strides": lambda: kda(state=layer.state.mT),
        "history has shape": lambda: kda(history=layer.history[:, :2]),
        "must be given together": lambda: kda(snapshot_after=cache.slots),
        "does not fit": lambda: kernels.mla(query, latent, kv_b[:, :6], *rest),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_empty_batches(kernels):
    x, matrix = torch.ones(0, 32), Matrix(torch.ones(32, 32))
    experts = kernels.pack_experts([Expert(matrix, matrix, matrix)], CPU)
    sites = Sites(torch.ones(1, 32), torch.ones(1, 32), (True,), 1e-5)
    for out in (
        kernels.rms_norm(x, torch.ones(32), 1e-5),
        kernels.activate(x, x, SITU),
        kernels.residual_stream(sites, x, x[:, None]).mix(0, x),
        kernels.run_experts(x, experts, x.int(), x, SITU),
    ):
        assert out.shape == x.shape
    assert not kernels.linear(torch.ones(30, 0), torch.ones(5, 0)).any()
