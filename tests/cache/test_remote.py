"""The shared tier, against real servers. Each node has its own folder, as on another machine."""

import signal

import pytest
import valkey

from k3_plugin.cache.format.record import Sealer, parse_header
from k3_plugin.cache.format.regions import Kind
from k3_plugin.cache.transfer.lookup import Match
from tests.cache.servers import PASSWORD, S3, Valkey, wait_for
from tests.cache.world import LAYOUT, Node, Rank, k3_sized, prompt, ranks_of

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
    hashes, ranks = prompt(*range(10, 50)), ranks_of(tp=2, pp=3)
    writers, reader = [machine() for _ in ranks], machine()
    for writer, rank in zip(writers, ranks, strict=True):
        assert reader.find(hashes).restorable == 0
        writer.save(hashes, [rank])
    assert reader.find(hashes + prompt(1)) == Match(40, 40)
    assert (reader.resume(hashes, ranks_of(tp=3)), reader.last_tier) == (40, "remote")
    assert writers[1].resume(hashes, [ranks[1]]) == 40
    assert reader.faults() == writers[0].faults() == set()


def test_an_earlier_snapshot_is_found_and_salts_do_not_share(machine):
    writer, reader = machine(), machine()
    writer.save(prompt(1, 2, salt="a"))
    writer.save(prompt(1, 2, *[3] * 50, salt="a"))
    assert reader.find(prompt(1, 2, *[3] * 45, 4, salt="a")) == Match(2, 47)
    assert reader.resume(prompt(1, 2, salt="b")) == reader.resume(prompt(1, 2)) == 0


@pytest.mark.parametrize("damage", ["corrupt", "gone", "unauthenticated"])
def test_a_bad_record_is_a_miss_and_is_then_replaced(machine, damage):
    hashes = prompt(1, 2, 3, 4, 5, salt=damage)
    writer, reader = machine(secret=SECRET), machine(secret=SECRET)
    writer.save(hashes)
    remote, key, region = writer.store.remote, writer.store.keys(hashes)[1], LAYOUT.whole[Kind.PAGE]
    ((_, _, record),) = writer.store.fetch(key, region, [remote])
    record = record.copy()
    if damage == "gone":
        remote.discard(key, region)
    else:
        record[-1] ^= 1
        if damage == "unauthenticated":  # someone with no secret gives it a valid checksum
            Sealer(None).seal(record, parse_header(record.tobytes())[0])
        remote.write(key, region, record)

    assert reader.restore(hashes) == damage
    assert damage in {cause for _, cause in reader.faults()}
    reader.save(hashes)
    assert machine(secret=SECRET).resume(hashes) == 5
    assert machine().resume(hashes) == 0


def test_the_largest_record_fits(machine):
    layout, ranks = k3_sized(mla_layers=1, kda_layers=1, heads=300), [Rank(range(2))]
    machine(layout=layout).save(prompt(1), ranks)
    assert machine(layout=layout).resume(prompt(1), ranks) == 1


@pytest.mark.parametrize("how", ["hangs", pytest.param("dies", marks=pytest.mark.exhaustive)])
def test_a_server_that_fails_and_comes_back(server, machine, caplog, how):
    node, before, after = machine(timeout=2), prompt(1, salt=how), prompt(1, 2, salt=how)
    server.child.process.send_signal(signal.SIGSTOP) if how == "hangs" else server.close()
    try:
        assert node.find(before) == Match(0, 0, "remote_down")
        node.save(before)
        assert node.resume(before) == 1  # the disk carries on
        assert ("remote", "remote_down") in node.faults()
    finally:
        server.child.process.send_signal(signal.SIGCONT) if how == "hangs" else server.start()

    wait_for(lambda: node.find(prompt(9, salt=how)).miss == "not_stored", "the server to be used")
    assert "is back" in caplog.text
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
