import gzip
import json
import shutil
import socket
from dataclasses import replace

import pytest

from demo import MODEL as DEMO
from k3_plugin.cache.admin.traces import read_trace
from k3_plugin.cache.api import Array, Draft, Kind, extend_page_hashes
from k3_plugin.chat.tokenizer import K3Tokenizer
from k3_plugin.cli import main
from k3_plugin.serving.cache_identity import describe_checkpoint
from tests import checkpoints
from tests.cache.test_format import CASE, STORE
from tests.cache.world import Node, Rank, prompt
from tests.checkpoints import PREFIX, TINY


@pytest.fixture
def k3(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("K3_CACHE_DIR", str(shutil.copytree(STORE, tmp_path / "cache")))

    def run(*arguments):
        status = main(["cache", *map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else err

    return run


def test_stats_verify_and_prune(k3, tmp_path):
    _, stats = k3("stats")
    assert (stats["records"], stats["pages"], stats["snapshots"]) == (3, 1, 1)
    assert k3("verify") == (0, {"good": 3, "under_another_secret": 0, "bad": {}})

    (tmp_path / "cache/v1/records/0/ff.k3c").write_bytes(b"stray")
    assert k3("prune", "--unused-days", 36500) == (0, {"freed_bytes": 5, "bytes": stats["bytes"]})
    assert k3("prune", "--max-size", 0) == (0, {"freed_bytes": stats["bytes"], "bytes": 0})
    assert not list((tmp_path / "cache").rglob("*.k3c"))


def test_verify_names_a_bad_record_and_repairs_only_when_asked(k3, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("K3_CACHE_SECRET", "not the one in use")
        assert k3("verify", "--repair") == (1, {"good": 0, "under_another_secret": 3, "bad": {}})
    path = tmp_path / "cache/v1/records/0/3.k3c"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    for flags in ([], ["--repair"]):
        status, verdict = k3("verify", *flags)
        assert (status, verdict["bad"]) == (1, {str(path): "its checksum does not match"})
    assert k3("stats")[1]["records"] == 0


def test_a_damaged_index_is_reported_and_prune_rebuilds_it(k3, tmp_path):
    (tmp_path / "cache/v1/index.sqlite").write_bytes(b"rubbish" * 999)
    status, message = k3("stats")
    assert status == 2
    assert "`k3 cache prune` rebuilds the index" in message
    assert k3("prune")[0] == 0
    assert k3("stats")[1]["records"] == 3


def test_explain(k3, tmp_path):
    def explain(tokens, *flags, model=TINY):
        (tmp_path / "prompt.json").write_text(json.dumps({"tokens": tokens}), encoding="utf-8-sig")
        status, result = k3(
            "explain", model, tmp_path / "prompt.json", "--dtype", "float32", *flags
        )
        assert status == (result["restored_tokens"] == 0)
        return result["restored_tokens"], result["cause"]

    tuned = checkpoints.read_tensors()
    tuned[f"{PREFIX}norm.weight"] += 1
    other_weights = checkpoints.write(tmp_path / "tuned", tensors=tuned)
    other_config = checkpoints.write(
        tmp_path / "eps", checkpoints.read_config(rms_norm_eps=1e-3), checkpoints.read_tensors()
    )

    assert explain(CASE.prompt) == (64, "hit")
    assert explain(CASE.prompt * 2) == (64, "diverges")
    assert explain(CASE.prompt[:64]) == (0, "too_short")
    assert explain(CASE.prompt[1:]) == (0, "not_stored")
    assert explain(CASE.prompt, "--salt", "x") == (0, "other_salt")
    assert explain(CASE.prompt, "--dtype", "bfloat16") == (0, "other_dtype")
    assert explain(CASE.prompt, model=other_weights) == (0, "other_weights")
    assert explain(CASE.prompt, model=other_config) == (0, "other_config")
    k3("prune", "--max-size", 0)
    assert explain(CASE.prompt) == (0, "evicted")


def test_explain_takes_a_request_as_a_client_sends_it(k3, tmp_path):
    messages = [{"role": "system", "content": "Be brief. " * 60}, {"role": "user", "content": "Hi"}]
    ids = K3Tokenizer(DEMO).apply_chat_template(messages, tokenize=True, add_generation_prompt=True)
    folder, whole_pages = tmp_path / "cache", (len(ids) - 1) // 64 * 64
    model = describe_checkpoint(DEMO, folder, "bfloat16", page_dtype="float8_e4m3fn")
    with Node(folder, *model) as node:
        node.save(extend_page_hashes([], ids[:-1], "a"), [Rank(range(model[1].num_layers))])

    def explain(request, *flags):
        (tmp_path / "request.json").write_text(json.dumps(request))
        status, result = k3("explain", DEMO, tmp_path / "request.json", *flags)
        return result if status == 2 else tuple(result.values())[:3]

    chat = {"model": "k3", "messages": messages, "cache_salt": "a"}
    assert whole_pages >= 128
    assert explain(chat, "--as-served") == (len(ids), whole_pages, "hit")
    assert explain({"prompt": ids, "cache_salt": "a"}, "--as-served") == (
        len(ids),
        whole_pages,
        "hit",
    )
    assert explain(chat) == (len(ids), 0, "other_dtype")
    assert explain(chat, "--as-served", "--salt", "b") == (len(ids), 0, "not_stored")
    assert explain({"prompt": "Hi"})[1:] == (0, "too_short")
    assert "request.json: The request has no messages" in explain({"messages": []})
    assert "cache_salt must be a string" in explain(chat | {"cache_salt": 7})
    assert "only its server knows" in explain({"input": "Hi", "previous_response_id": "resp_1"})
    assert "must hold a request with" in explain({"prompt": ["two", "prompts"]})


@pytest.mark.parametrize("following", [b"", b"[%d]" % CASE.prompt[64]], ids=["none", "one"])
def test_explain_finds_what_a_draft_that_reads_ahead_stored(k3, tmp_path, following):
    identity, layout = describe_checkpoint(TINY, tmp_path, "bfloat16")
    layout = replace(layout, draft=Draft(Kind.PAGE, 1, [Array("keys", "bfloat16", (64, 2))]))
    hashes = extend_page_hashes([], CASE.prompt[:64], extras={0: following} if following else None)

    def explain(tokens):
        (tmp_path / "prompt.json").write_text(json.dumps(tokens))
        result = k3("explain", TINY, tmp_path / "prompt.json", "--as-served")[1]
        return result["restored_tokens"], result["cause"]

    with Node(tmp_path / "cache", identity, layout) as node:
        node.save(hashes, [Rank(range(9))], state=False)
        assert explain(CASE.prompt) == (0, "no_snapshot")
        node.save(hashes, [Rank(range(9))])
    assert explain(CASE.prompt) == (64, "hit")
    other_next = [*CASE.prompt[:64], CASE.prompt[64] + 1]
    assert explain(other_next)[0] == (0 if following else 64)


def test_stats_shows_the_budget(k3, tmp_path, monkeypatch):
    def budget():
        stats = k3("stats")[1]
        return stats["budget_bytes"], stats["budget_from"]

    quarter = pytest.approx(shutil.disk_usage(tmp_path).free / 4, rel=0.2)
    assert budget() == (quarter, "a quarter of the free space")
    monkeypatch.setenv("K3_CACHE_DISK", "2GB")
    assert budget() == (2 * 10**9, "K3_CACHE_DISK")
    Node(tmp_path / "cache", disk_bytes=5 * 10**9).cache.close()
    assert budget() == (5 * 10**9, "K3_CACHE_DISK")  # the server's, and not this shell's


def test_forget_cannot_attribute_what_format_1_stored(k3):
    left = {"deleted_records": {"disk": 0}, "unattributed_records": {"disk": 3}}
    assert k3("forget", "--salt", "a") == (1, left)
    assert k3("forget", "--salt", "")[0] == 2
    assert k3("stats")[1]["records"] == 3


def test_forget_empties_the_disk_even_if_the_remote_is_down(k3, tmp_path, monkeypatch):
    with Node(tmp_path / "cache") as node:
        node.save(prompt(1, salt="a"), salt="a")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("K3_CACHE_REMOTE", f"valkey://127.0.0.1:{silent.getsockname()[1]}")
        status, message = k3("forget", "--salt", "a")
    assert (status, "The remote tier failed" in message) == (2, True)
    assert k3("stats")[1]["records"] == 3


def test_simulate_counts_by_hand(k3, tmp_path):
    """The second request finds the first's pages but no snapshot, and leaves one for the third."""
    blocks = [[1, 2, 9], [1, 3, 9], [1, 4, 9], [1, 2, 9]]
    lines = [
        {"timestamp": n, "input_length": 1100, "hash_ids": ids} for n, ids in enumerate(blocks)
    ]
    trace = tmp_path / "trace.jsonl.gz"
    trace.write_bytes(gzip.compress("\r\n\r\n".join(map(json.dumps, lines)).encode("utf-8-sig")))

    status, result = k3("simulate", trace, "--sizes", "1MB", "1TB", "--plot", tmp_path / "plot.png")
    expected = pytest.approx((512 + 1024) / 4400)
    assert (status, result["unbounded"]) == (0, expected)
    assert [row["policy"] for row in result["sizes"]] == [0, expected]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "holds no requests"),
        (
            '\n{"timestamp": 1, "hash_ids": []}',
            "line 2 is not a request or a conversation: "
            "Object missing required field `input_length`",
        ),
        ('{"timestamp": 1, "input_length": -1, "hash_ids": []}', ">= 0 - at `$.input_length`"),
        ('{"block_size": 100, "requests": [{"t": 0, "in": 9, "hash_ids": []}]}', "must divide 512"),
        ('{"requests": [{"t": 0, "in": 9, "hash_ids": []}]}', "at `$.block_size`"),
        ('{"requests": 3}', "line 1 is not a request"),
        ("[1, 2]", "Expected `object`, got `array`"),
        ("timestamp,input_length", "line 1 is not a request"),
    ],
)
def test_a_bad_trace(k3, tmp_path, text, expected):
    (tmp_path / "trace").write_text(text)
    status, message = k3("simulate", tmp_path / "trace")
    assert status == 2
    assert expected in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_trace_as_other_tools_write_it(tmp_path, encoding):
    """Quoted times, named blocks, NaN in a field that is not used, and a sub-agent to leave out."""
    turn = {"t": "0.5", "in": 600, "hash_ids": ["a", "b"], "cost": float("nan")}
    lines = [
        {"block_size": 256, "requests": [turn, {"requests": [turn]}]},
        {"block_size": None, "requests": []},
        {"timestamp": "0", "input_length": 1100, "hash_ids": ["x", "y", "z"]},
    ]
    (tmp_path / "trace").write_text("\r\n".join(map(json.dumps, lines)), encoding)
    requests = read_trace(tmp_path / "trace")
    assert [(tokens, len(chain)) for tokens, chain in requests] == [(1100, 2), (600, 1)]


def test_a_folder_with_no_cache_is_left_alone(k3, tmp_path):
    status, message = k3("prune", "--dir", tmp_path / "typo")
    assert (status, "holds no cache" in message) == (2, True)
    assert not (tmp_path / "typo").exists()
