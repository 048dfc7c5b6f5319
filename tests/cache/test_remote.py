"""The shared tier, against real servers. Each node has its own folder, as on another machine."""

import signal
from dataclasses import replace

import pytest
import torch
import valkey

from k3_plugin.cache.lookup import Found
from k3_plugin.cache.pieces import Kind, Layout
from k3_plugin.cache.record import Sealer, parse_header
from k3_plugin.cache.restore import Restore
from k3_plugin.cache.tensors import RankPart
from tests.cache.servers import PASSWORD, S3, Valkey, wait_for
from tests.cache.world import IDENTITY, Node, parts, prompt

SECRET = "sixteen or more characters"


@pytest.fixture(scope="module", params=[Valkey, S3], ids=["valkey", "s3"])
def server(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def machine(server, tmp_path_factory, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    nodes = []

    def another(**settings):
        nodes.append(Node(tmp_path_factory.mktemp("node"), **{"remote": server.url} | settings))
        return nodes[-1]

    yield another
    for node in nodes:
        node.store.close()


def test_ranks_on_different_machines_meet(machine):
    hashes, ranks = prompt(*range(10, 50)), parts(tp=2, pp=3)
    writers, reader = [machine() for _ in ranks], machine()
    for writer, part in zip(writers, ranks, strict=True):
        assert reader.find(hashes).snapshot == 0
        writer.save(hashes, [part])
    assert reader.find(hashes + prompt(1)) == Found(40, 40)
    assert (reader.resume(hashes, parts(tp=3)), reader.last_tier) == (40, "remote")
    assert writers[1].resume(hashes, [ranks[1]]) == 40
    assert reader.faults() == writers[0].faults() == set()


def test_an_earlier_snapshot_is_found_and_salts_do_not_share(machine):
    writer, reader = machine(), machine()
    writer.save(prompt(1, 2, salt="a"))
    writer.save(prompt(1, 2, *[3] * 50, salt="a"))
    assert reader.find(prompt(1, 2, *[3] * 45, 4, salt="a")) == Found(2, 47)
    assert reader.resume(prompt(1, 2, salt="b")) == reader.resume(prompt(1, 2)) == 0


@pytest.mark.parametrize("damage", ["corrupt", "gone", "unauthenticated"])
def test_a_bad_record_is_a_miss_and_is_then_replaced(machine, damage):
    hashes = prompt(1, 2, 3, 4, 5, salt=damage)
    writer, reader = machine(secret=SECRET), machine(secret=SECRET)
    writer.save(hashes)
    remote, key, piece = writer.store.remote, writer.store.keys(hashes)[1], parts()[0].pages
    ((_, _, record),) = writer.store.fetch(key, piece, [remote])
    record = record.copy()
    if damage == "gone":
        remote.discard(key, piece)
    else:
        record[-1] ^= 1
        if damage == "unauthenticated":  # someone with no secret gives it a valid checksum
            Sealer(None).seal(record, parse_header(record.tobytes())[0])
        remote.write(key, piece, record)

    assert reader.restore(hashes) == damage
    assert damage in {cause for _, cause in reader.faults()}
    reader.save(hashes)
    assert machine(secret=SECRET).resume(hashes) == 5
    assert machine().resume(hashes) == 0


def test_the_largest_record_fits(machine):
    layout = Layout(1, 576, "bfloat16", 1, 300, 128, 3, "bfloat16", "float32")
    part, identity = RankPart(*map(layout.whole, Kind)), replace(IDENTITY, layout=layout)
    writer, reader = machine(identity=identity), machine(identity=identity)
    slots = [(torch.randn(3, 3 * 300 * 128).bfloat16(), torch.randn(300, 128, 128))]
    chain = writer.store.keys(prompt(1))
    writer.saver(part).save_pages(chain, lambda _: [torch.ones(64, 576).bfloat16()])
    writer.saver(part).save_state(chain, slots)
    assert writer.store.flush()
    restored = [tuple(map(torch.zeros_like, slots[0]))]
    assert Restore(reader.store, part, chain, slots=restored).wait()
    torch.testing.assert_close(restored, slots, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["hangs", "dies"])
def test_a_server_that_fails_and_comes_back(server, machine, caplog, how):
    node, before, after = machine(timeout=2), prompt(1, salt=how), prompt(1, 2, salt=how)
    server.child.process.send_signal(signal.SIGSTOP) if how == "hangs" else server.close()
    try:
        assert node.find(before) == Found(0, 0, "remote_down")
        node.save(before)
        assert node.resume(before) == 1  # the disk carries on
        assert ("remote", "remote_down") in node.faults()
    finally:
        server.child.process.send_signal(signal.SIGCONT) if how == "hangs" else server.start()

    wait_for(lambda: "is back" in caplog.text)
    node.save(after)
    assert machine().resume(after) == 2
    assert "remote: remote_down" in caplog.text
    assert "w0rd" not in caplog.text + str(node.store) + repr(node.store.settings)


def test_valkey_with_a_wrong_password_or_no_room(tmp_path, caplog):
    with Valkey(tmp_path) as server:
        with Node(tmp_path / "a", remote=server.url.replace("test", "guess")) as node:
            assert node.find(prompt(1)).miss == "remote_down"
        assert "invalid username-password" in caplog.text
        assert "w0rd" not in caplog.text

        with Node(tmp_path / "b", remote=server.url) as node:
            node.save(prompt(1))
            valkey.Valkey("127.0.0.1", server.port, password=PASSWORD).config_set("maxmemory", 1)
            node.save(prompt(2))
            assert node.faults() == {("remote", "remote_refused")}
        with Node(tmp_path / "c", remote=server.url) as node:
            assert node.resume(prompt(1)) == 1
