"""The tiered cache in a running server, while its disk and its remote tier misbehave."""

import fcntl
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from k3_plugin.cache.admin.explain import explain
from k3_plugin.cache.faults import Fault, Miss
from k3_plugin.cache.format.regions import Kind
from k3_plugin.cli import main
from k3_plugin.serving.cache_identity import describe_checkpoint
from tests.cache.dashboard import assert_dashboard_fits
from tests.cache.disks import read_only, small_disk
from tests.cache.links import Link
from tests.cache.servers import Valkey, wait_for
from tests.cache.world import Node, Rank
from tests.checkpoints import TINY, golden
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_golden, assert_right, tokens
from tests.hosts.tiered import TieredServer

_WRITING = "queued bytes before stopping"


def exhaustive(*cases):
    return [pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


class TestOnDisk:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, host, tmp_path_factory):
        env = {"K3_CACHE_RAM": "0", "K3_CACHE_DISK": "1GB", "K3_CACHE_TIMEOUT": "5"}
        with TieredServer(host, TINY, tmp_path_factory.mktemp("cache"), env, chunk=256) as server:
            yield server

    def test_the_dashboard_finds_every_series_before_anything_is_counted(self, server):
        """This runs first, when there has been no hit, miss or fault."""
        samples = server.samples()
        counted = {
            sample.name for sample in samples if sample.name.endswith("_total") and sample.value
        }
        assert not counted & {"k3_cache_hits_total", "k3_cache_faults_total"}
        assert_dashboard_fits(samples)
        causes = {s.labels["cause"] for s in samples if s.name == "k3_cache_misses_total"}
        assert causes == {*Miss, *Fault}

    def test_tokens_are_counted_by_where_they_came_from(self, server):
        def counts():
            found = (s for s in server.samples() if s.name == "k3_cache_tokens_total")
            return Counter({sample.labels["source"]: sample.value for sample in found})

        prompt = tokens(460, 30)
        server.store(prompt)
        server.api.evict()
        before = counts()
        cached = [server.api.complete(p, 4).cached for p in (prompt, prompt + tokens(9, 1), [1, 2])]
        assert cached == [448, 448, 0]
        expected = {"disk": 448, "host": 448, "computed": 12 + 21 + 2}
        wait_for(lambda: (counts() - before).total() >= 931, "the counts", 30)
        assert counts() - before == expected

    def test_forget_deletes_one_salt(self, server):
        prompt = tokens(200, 31)
        for salt in ("leaves", "stays", None):
            server.store(prompt, salt)
        assert main(["cache", "forget", "--dir", str(server.folder), "--salt", "leaves"]) == 0
        assert [server.ask(prompt, salt) for salt in ("leaves", "stays", None)] == [0, 192, 192]

    def test_a_warmed_prompt_serves_its_first_user(self, server):
        """As the manual says: two requests that part where the shared text ends."""
        shared = tokens(250, 32)
        for seed in (1, 2):
            server.api.complete(shared + tokens(20, seed), 1)
        server.wait_until_stored(shared)
        assert server.ask(shared + tokens(100, 3)) == 192

    def test_golden_after_eviction_with_metrics(self, server):
        case = golden(TINY)[0]
        assert server.store(case.prompt) == 0
        server.api.evict()
        answer = server.api.complete(case.prompt, 4)  # the fifth token ends the text
        assert_golden([case._replace(tokens=case.tokens[:4])], [answer])
        assert answer.cached == 64
        assert server.metric("hits_total", tier="disk") >= 1
        assert server.metric("misses_total", cause="not_stored") >= 1
        written = server.metric("bytes_total", tier="disk", direction="write")
        assert 0 < server.metric("bytes_total", tier="disk", direction="read") <= written
        assert server.metric("seconds_count", tier="disk", direction="read") >= 2

    @pytest.mark.parametrize("length", [128, 257, *exhaustive(65, 127, 129, 200, 256, 700)])
    def test_c1_every_length_around_a_block_or_a_chunk(self, server, length):
        prompt, whole_pages = tokens(length, length), (length - 1) // 64 * 64
        server.store(prompt)
        assert server.ask([*prompt, 0]) >= whole_pages
        longer = prompt + tokens(150, 1)
        assert server.store(longer) >= whole_pages
        assert server.ask(longer) == (length + 149) // 64 * 64

    def test_a_restore_goes_on_from_what_the_host_still_has(self, server):
        prompt = tokens(460, 2)
        server.store(prompt)
        server.ask(prompt[:200])
        answer = server.api.complete(prompt, 4)
        assert_right(TINY, [prompt], [answer])
        assert answer.cached == 448

    @pytest.mark.parametrize("branches", [2, *exhaustive(9)])
    def test_h4_a_prefix_its_branches_eviction_and_the_prefix_again(self, server, branches):
        prefix = tokens(200, 50 + branches)
        server.store(prefix)
        for branch in range(branches):
            assert server.store(prefix + tokens(70, branch)) == 192
        assert server.ask(prefix) == 192

    @pytest.mark.exhaustive_with(host="sglang")
    def test_c8_salts_do_not_share(self, server):
        prompt = tokens(140, 4)
        server.store(prompt, "one")
        assert [server.ask(prompt, salt) for salt in ("two", None, "one")] == [0, 0, 128]

    @pytest.mark.parametrize("count", [4, *exhaustive(8)])
    def test_many_restores_at_once_with_some_abandoned(self, server, count):
        prompts = [tokens(70 + 20 * seed, 20 + seed) for seed in range(count)]
        for prompt in prompts:
            server.store(prompt)
        server.api.evict()
        with ThreadPoolExecutor(12) as clients:
            abandoned = [clients.submit(server.api.abandon, prompt, 50) for prompt in prompts[:4]]
            answers = list(clients.map(lambda prompt: server.api.complete(prompt, 4), prompts))
        assert [future.exception() for future in abandoned] == [None] * 4
        assert_right(TINY, prompts, answers)
        assert all(answer.cached >= 64 for answer in answers)
        wait_for(lambda: not server.api.leaks(), "the blocks to be freed")

    @pytest.mark.parametrize(
        ("kind", "cause"),
        [
            (Kind.PAGE, "corrupt"),
            (Kind.STATE, "gone"),
            pytest.param(Kind.PAGE, "timeout", marks=pytest.mark.exhaustive),
            pytest.param(Kind.STATE, "corrupt", marks=pytest.mark.exhaustive),
            pytest.param(Kind.PAGE, "gone", marks=pytest.mark.exhaustive),
            pytest.param(Kind.STATE, "timeout", marks=pytest.mark.exhaustive),
        ],
        ids=lambda value: getattr(value, "name", value),
    )
    def test_c3_c4_c7_a_bad_record_is_recomputed_and_replaced(self, server, kind, cause):
        prompt = tokens(150, ord(cause[0]) + 100 * kind)
        server.store(prompt)
        path = server.file(prompt, kind)
        data = path.read_bytes()
        path.unlink()
        if cause == "corrupt":
            path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        elif cause == "timeout":
            os.mkfifo(path)

        assert server.ask(prompt) == 0
        server.assert_reports(cause)
        assert server.metric("misses_total", cause=cause) >= 1
        server.store(prompt)
        assert server.ask(prompt) == 128

    @pytest.mark.exhaustive
    def test_a_damaged_index(self, server):
        prompt = tokens(150, 5)
        server.store(prompt)
        for path in (server.folder / "v1").glob("index.sqlite*"):
            path.unlink()
        (server.folder / "v1" / "index.sqlite").write_bytes(os.urandom(20_000))
        server.ask(tokens(150, 6))
        server.assert_reports("damaged_index")
        server.wait_until_stored(prompt)
        assert server.ask(prompt) == 128

    @pytest.mark.exhaustive
    def test_a_read_only_folder(self, server):
        with read_only(server.folder):
            server.ask(tokens(150, 7))
            server.assert_reports("read_only")

    @pytest.mark.exhaustive_with(host="sglang")
    def test_a_full_disk(self, server):
        with small_disk(server.folder, megabytes=1) as fill, fill():
            server.ask(tokens(150, 8))
            server.assert_reports("disk_full")
        server.store(tokens(150, 9))


@pytest.mark.exhaustive
def test_a_remote_that_dies_and_comes_back_and_then_sigterm(host, tmp_path):
    first, during, after = (tokens(150, seed) for seed in range(3))
    env = {"K3_CACHE_TIMEOUT": "120"}
    with (
        Valkey(tmp_path) as remote,
        TieredServer(
            host, TINY, tmp_path / "cache", env | {"K3_CACHE_REMOTE": remote.url}
        ) as server,
    ):
        elsewhere = {"folder": tmp_path / "elsewhere", "remote": remote.url}
        server.store(first)
        assert server.ask(first) == 128
        assert server.metric("hits_total", tier="ram") >= 1

        remote.close()
        server.store(during)
        server.assert_reports("remote_down")
        remote.start()
        salts = []

        def look_ups_and_uploads_reach_it():
            """A scheduler and a worker each find out for themselves."""
            clean_misses = server.metric("misses_total", cause="not_stored")
            salts.append(f"probe {len(salts)}")
            server.store(first, salts[-1])
            looked_up = server.metric("misses_total", cause="not_stored") > clean_misses
            return looked_up and any(server.stored_tokens(first, s, **elsewhere) for s in salts)

        wait_for(look_ups_and_uploads_reach_it, "the remote tier to be used again")
        assert "is back" in server.log
        server.ask(after)
        server.wait_until_stored(after, **elsewhere)

        shutil.rmtree(server.folder / "v1")
        assert server.ask(after) == 128
        assert server.store(after + tokens(100, 9)) == 128  # what follows a remote hit is kept too
        assert "w0rd" not in server.log

        remote.close()
        prompts = stop_with_writes_queued(server)
        remote.start()
        with server.view(remote=remote.url) as next_start:
            next_start.on(Rank(range(9)))
            for prompt in prompts:
                server.wait_until_stored(prompt, **elsewhere)


@pytest.mark.exhaustive
def test_sigterm_with_a_remote_that_hangs_and_two_ranks(host, tmp_path):
    with Valkey(tmp_path) as remote, Link(remote.port) as link:
        url = remote.url.replace(str(remote.port), str(link.port))
        env = {"K3_CACHE_REMOTE": url, "K3_CACHE_TIMEOUT": "120"}
        elsewhere = {"folder": tmp_path / "elsewhere", "remote": url}
        with TieredServer(host, TINY, tmp_path / "cache", env, tp=2) as server:
            prompts = stop_with_writes_queued(server, just_before=link.is_open.clear)
            assert "which the next start will finish" in server.log
        link.is_open.set()
        with TieredServer(host, TINY, tmp_path / "cache", env) as server:
            for prompt in prompts:
                server.wait_until_stored(prompt, **elsewhere)


@pytest.mark.exhaustive
def test_a_script_that_ends_loses_nothing(host, tmp_path):
    prompt = tokens(150, 1)
    with (
        Engine(host, TINY, {"K3_CACHE_DIR": str(tmp_path), "K3_CACHE_TIMEOUT": "120"}) as engine,
        slow_disk(tmp_path, until=lambda: _WRITING in engine.log),
    ):
        engine.generate([prompt], 2)
        engine.finish()
    with Node(tmp_path, *describe_checkpoint(TINY, tmp_path, "float32")) as node:
        assert explain(node.store, prompt).restored_tokens == 128


@contextmanager
def slow_disk(folder, until):
    """Holds the folder's lock, so that every write stays queued."""
    with (folder / "v1" / "lock").open() as lock, ThreadPoolExecutor() as background:
        fcntl.flock(lock, fcntl.LOCK_EX)
        waiting = background.submit(wait_for, until, "the host to wait for its writes")
        waiting.add_done_callback(lambda _: fcntl.flock(lock, fcntl.LOCK_UN))
        yield
        waiting.result()


def stop_with_writes_queued(server, just_before=lambda: None):
    """Sends SIGTERM after three prompts, checks that the disk has them, and returns them."""
    prompts = [tokens(300, 40 + seed) for seed in range(3)]
    with slow_disk(server.folder, until=lambda: _WRITING in server.log):
        for prompt in prompts:
            server.api.complete(prompt, 2)
        just_before()
        server.process.terminate()
        server.wait(120)
    assert [server.stored_tokens(prompt) for prompt in prompts] == [256] * 3
    return prompts
