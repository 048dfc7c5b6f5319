"""One server of each host, started with the command that `k3 plan` gives, on the demo model."""

import contextlib
import csv
import io
import json
import os
import re
import shlex
import shutil
import socket
import threading
from unittest import mock
from uuid import uuid4

import pytest
from safetensors.torch import load_file, save_file

from demo import DRAFT, MODEL, quiz
from k3_plugin.cli import main
from k3_plugin.cli.probing import server as client
from k3_plugin.cli.probing.layerwise import open_source
from k3_plugin.cli.verify import serving
from k3_plugin.serving.choices import choose
from tests.cli.reports import Page, check, failures, not_ok, statuses
from tests.hosts.server import Server

KEY = "key-of-the-test"
CONCURRENCY, CONTEXT = 5, 2048
REPORTING = {
    "vllm": "--enable-prompt-tokens-details",
    "sglang": "--enable-metrics --enable-cache-report",
}
WAYS = ("cold", "warm", "chunked", "decode", "batched")
STRICT = ("--tolerance", 0.001, "--length", 400)
OPTIONS = {"K3_PROJECTIONS": "int8", "VLLM_BATCH_INVARIANT": "1"}
# `make test` starts vLLM with both options and SGLang with neither. The rest is exhaustive.
VLLM, SGLANG = ("vllm", OPTIONS), ("sglang", {})
SETUPS = [
    pytest.param(
        (host, options),
        id=f"{host}-{'int8-deterministic' if options else 'default'}",
        marks=[getattr(pytest.mark, host), *more_marks],
    )
    for host, options, *more_marks in (
        VLLM,
        SGLANG,
        ("vllm", {}, pytest.mark.exhaustive),
        ("sglang", OPTIONS, pytest.mark.exhaustive),
    )
]


@pytest.fixture(scope="module", params=SETUPS)
def setup(request):
    """A host, and the variables under which the `k3` command runs."""
    return request.param


@pytest.fixture(scope="module")
def host(setup):
    return setup[0]


@pytest.fixture(scope="module")
def plan(setup):
    return make_plan(*setup)


def make_plan(host, options, *flags):
    sizes = f"--memory 2GB --dtype float32 --context {CONTEXT} --concurrency {CONCURRENCY}"
    with mock.patch.dict(os.environ, options), contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["plan", str(MODEL), *sizes.split(), *flags, "--json"]) == 0
    return json.loads(out.getvalue())["hosts"][host]


@pytest.fixture(scope="module")
def server(host, plan):
    with serve_as_planned(host, plan) as started:
        yield started


@contextlib.contextmanager
def serve_as_planned(host, plan):
    words = shlex.split(plan["commands"][0])
    start, end = words.index(host), words.index(str(MODEL)) + 1
    variables = dict(word.split("=") for word in words[:start])
    flags = [*words[end:], *REPORTING[host].split(), "--api-key", KEY]
    with Server(host, MODEL, variables, flags, dtype=None) as server:
        assert server.process.args[1 : end - start] == words[start + 1 : end]
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server.wait_until_ready()


@pytest.fixture
def url(setup, server, monkeypatch):
    for name, value in {"K3_API_KEY": KEY, **setup[1]}.items():
        monkeypatch.setenv(name, value)
    return str(server.http.base_url)


def test_the_host_allocates_what_was_planned(host, server, plan):
    assert_allocated_as_planned(host, server, plan, value_bytes=4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=getattr(pytest.mark, n)) for n in REPORTING]
)
@pytest.mark.parametrize(
    "drafts", [("--drafts", "4"), ("--draft-model", str(DRAFT))], ids=["ngram", "dspark"]
)
def test_it_does_with_narrow_caches_and_drafts_too(name, drafts):
    plan = make_plan(name, {}, "--fp8-pages", "--bf16-state", *drafts)
    with serve_as_planned(name, plan) as server:
        assert ", fp8 pages, bf16 state" in server.log
        assert_allocated_as_planned(name, server, plan, value_bytes=1)


def assert_allocated_as_planned(host, server, plan, value_bytes):
    (stage,), metrics = plan["stages"], server.http.get("/metrics").text
    if host == "vllm":
        blocks, block, concurrency = (
            float(re.search(rf'[{{,]{name}="([\d.]+)"', metrics)[1])
            for name in ("num_gpu_blocks", "mamba_block_size", "kv_cache_max_concurrency")
        )
        text = json.loads((MODEL / "config.json").read_text())["text_config"]
        row = value_bytes * (text["kv_lora_rank"] + text["qk_rope_head_dim"])
        layers = len(text["linear_attn_config"]["full_attn_layers"])
        pool = int(re.search(r"--kv-cache-memory-bytes (\d+)", plan["commands"][0])[1])
        assert blocks * block * row * layers == pool
        assert pool == stage["kda_bytes"] + stage["mla_bytes"] or "dspark" in plan["commands"][0]
        assert CONCURRENCY <= concurrency < CONCURRENCY + 0.2
    else:
        gib = re.search(r"^sglang:kv_cache_memory_usage_gb{.*} (\S+)", metrics, re.M)[1]
        assert float(gib) * 2**30 == stage["mla_bytes"]
        (state,) = server.http.get("/server_info").json()["internal_states"]
        assert state["effective_max_running_requests_per_dp"] == CONCURRENCY


@pytest.mark.exhaustive_with(setup=VLLM)
def test_verify_passes_and_keeps_the_key_out_of_the_report(k3, host, server, url, tmp_path):
    status, report = k3("verify", MODEL, "--url", url, *STRICT, "--output", tmp_path / "r.json")
    assert (status, not_ok(report)) == (0, {})
    assert {f"server {way}" for way in (*WAYS, "weights")} <= set(statuses(report))
    assert re.fullmatch(rf"{host} \d+\.\d+\.\d+", report["versions"]["server"])
    assert f"with kernels: {report['versions']['kernels']}\n" in server.log
    assert json.loads((tmp_path / "r.json").read_text()) == report
    assert KEY not in json.dumps(report)


@pytest.mark.exhaustive_with(setup=VLLM)
def test_verify_sees_that_the_server_has_other_weights(k3, url, tmp_path):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    for shard in folder.glob("*.safetensors"):
        tensors = load_file(shard)
        save_file({k: v + 1 if k.endswith("A_log") else v for k, v in tensors.items()}, shard)
    status, report = k3("verify", folder, "--url", url, "--tolerance", 0.001, "--length", 40)
    assert (status, failures(report)) == (1, ["server weights"])


@pytest.mark.exhaustive_with(setup=SGLANG)
def test_verify_needs_the_servers_projections(setup, url, monkeypatch):
    with contextlib.closing(client.Server(url)) as server:
        checks = serving.ServingChecks(server, 40, 0.001, exact=False)
        assert next(checks.run()).status == "ok"
    for projections in ("exact", "int8"):
        monkeypatch.setenv("K3_PROJECTIONS", projections)
        found = checks.compare_with_checkpoint(open_source(MODEL, choose("cpu")))
        assert (found.status == "ok") == (projections == setup[1].get("K3_PROJECTIONS", "exact"))


@pytest.mark.parametrize(
    "picks",
    [(0, 1), *(pytest.param((n,), marks=pytest.mark.exhaustive) for n in (0, 1))],
    ids=["both", "first", "second"],
)
def test_verify_names_the_ways_in_which_a_state_is_lost(k3, host, url, monkeypatch, picks):
    """The server answers as it would if it had forgotten all but the last few tokens."""
    ways = [{"vllm": ("warm", "decode"), "sglang": ("chunked", "batched")}[host][n] for n in picks]
    complete, first_prompts = serving.complete, {}

    def forgetful(server, prompt, count, salt):
        resumes, first = salt in first_prompts, first_prompts.setdefault(salt, prompt)
        forgets = {
            "warm": resumes and first == prompt,
            "chunked": resumes and first != prompt,
            "decode": not resumes and count == 1,
            "batched": threading.current_thread() is not threading.main_thread(),
        }
        return complete(server, prompt[-3:] if any(map(forgets.get, ways)) else prompt, count, salt)

    monkeypatch.setattr(serving, "complete", forgetful)
    status, report = k3("verify", "--url", url, "--tolerance", 0.001, "--length", 40)
    assert (status, failures(report)) == (1, [f"server {way}" for way in ways])


@pytest.mark.exhaustive_with(setup=SGLANG)
def test_verify_with_a_cache_that_never_hits_and_a_batch_that_moves_one_bit(
    k3, setup, url, monkeypatch
):
    """It does not vouch for that cache, and only the deterministic mode minds that bit."""

    def altered(server, prompt, count, _, complete=serving.complete):
        answer = complete(server, prompt, count, uuid4().hex)
        if threading.current_thread() is not threading.main_thread():
            answer.logprobs[0][answer.tokens[0]] -= 1e-7
        return answer

    monkeypatch.setattr(serving, "complete", altered)
    _, report = k3("verify", "--url", url, "--length", 40)
    batched = {"server batched": "failed"} if setup[1] else {}
    assert not_ok(report) == {"server warm": "warning", "server chunked": "warning", **batched}
    assert "no cache hit" in check(report, "server warm")["detail"]


@pytest.mark.exhaustive_with(setup=VLLM)
def test_recall_of_the_users_own_questions(k3, url, tmp_path):
    readings = [quiz.reading(seed, 300) for seed in (0, 1)]
    asked = [(r.document, question) for r in readings for question in r.questions[:3]]
    asked.append((readings[0].document, asked[0][1]._replace(answer="<b>nobody</b>")))
    with (tmp_path / "q.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [(question.answer, question.text, document) for document, question in asked]
        csv.writer(file, delimiter=";").writerows([("Answer", "Question", "Document"), (), *rows])

    files = ("--questions", tmp_path / "q.csv", "--output", tmp_path / "recall.html")
    status, report = k3("eval", "recall", "--url", url, *files, "--min-recall", 0.5)
    cold, warm = report["trials"][::2], report["trials"][1::2]
    questions = {(question.text, question.answer): question for _, question in asked}
    right = [questions[t["question"], t["answer"]].is_answered_by(t["reply"]) for t in cold]
    assert [trial["correct"] for trial in cold] == right
    assert 4 <= sum(right) <= 6
    assert (status, report["recall"]) == (0, dict.fromkeys(("cold", "warm"), sum(right) / 7))
    assert [trial["turn"] for trial in cold] == [1, 2, 3, 1, 1, 2, 3]
    assert [trial["reply"] for trial in warm] == [trial["reply"] for trial in cold]
    assert not any(trial["cached_tokens"] for trial in cold)
    assert all(trial["cached_tokens"] for trial in warm)

    page = Page(tmp_path / "recall.html")
    page.assert_inert()
    assert "wanted: <b>nobody</b>" in page.text
    status, text = k3("eval", "recall", "--url", url, *files, "--max-tokens", 1, as_json=False)
    assert (status, "By depth, warm" in text) == (1, True)
    assert "14 of the wrong replies were cut off" in text


@pytest.mark.exhaustive_with(setup=SGLANG)
def test_built_in_documents_on_a_server_of_another_make(k3, url, monkeypatch, request):
    """It gets no `cache_salt`, and the cold runs must miss all the same."""
    card = client.Server._model_card
    monkeypatch.setattr(client.Server, "_model_card", lambda *a: card(*a) | {"owned_by": "acme"})
    sizes = ("--lengths", 800, "--turns", 1, "--max-tokens", 1)
    status, report = k3("eval", "recall", "--url", f"{url}/v1/", *sizes)
    cold, warm = report["trials"][::2], report["trials"][1::2]
    assert (status, [trial["depth"] for trial in cold]) == (1, [0, 25, 50, 75, 100])
    for miss, hit in zip(cold, warm, strict=True):
        assert miss["prompt_tokens"] == pytest.approx(800, rel=0.1)
        assert miss["cut_off"]
        assert (miss["cached_tokens"] or 0) < 200
        # In SGLang a prompt that ends on a page cannot hit itself. It counts three tokens fewer.
        if "sglang" not in request.node.name or (hit["prompt_tokens"] + 3) % 64:
            assert hit["cached_tokens"] > 200


def test_bad_input(k3, url, monkeypatch):
    def refusal(*arguments):
        status, message = k3(*arguments, "--url", url)
        assert status == 2
        return message

    assert "Keep --lengths to" in refusal("eval", "recall", "--lengths", CONTEXT)
    assert "--length must be" in refusal("verify", "--length", CONTEXT)
    assert f"serves {MODEL}" in refusal("verify", "--served-model-name", "another")
    monkeypatch.setenv("K3_API_KEY", "a-wrong-key")
    assert "refused the key in K3_API_KEY" in refusal("verify")
    monkeypatch.delenv("K3_API_KEY")
    assert "needs a key" in refusal("eval", "recall")


def test_a_server_that_is_down(k3):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        status, message = k3("verify", "--url", f"http://127.0.0.1:{held.getsockname()[1]}")
    assert (status, "did not answer" in message) == (2, True)
