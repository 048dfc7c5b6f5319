"""The shared tier, against real servers. Each node has its own folder, as on another machine."""

import json
import re
import shutil
import signal
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Event, Thread

import pytest
import torch

from k3_plugin.cache.admin.maintenance import prune, statistics
from k3_plugin.cache.format.record import Sealer, parse_header
from k3_plugin.cache.format.regions import Kind
from k3_plugin.cache.transfer.lookup import Match
from k3_plugin.cli import main
from k3_plugin.errors import K3Error
from k3_plugin.serving.cache_identity import describe_checkpoint
from tests.cache.links import Link
from tests.cache.servers import PASSWORD, S3, Valkey, valkey_cluster, wait_for
from tests.cache.test_format import HASHES, STORE
from tests.cache.world import LAYOUT, Node, Rank, k3_sized, prompt, ranks_of
from tests.checkpoints import FIXTURES, TINY

SECRET = "sixteen or more characters"
NOTES = FIXTURES / "cache-notes-1"
only_valkey = pytest.mark.parametrize("server", [Valkey], ids=["valkey"], indirect=True)
# For what lies above the clients, where S3 only repeats Valkey more slowly.
mostly_valkey = pytest.mark.parametrize(
    "server",
    [Valkey, pytest.param(S3, marks=pytest.mark.exhaustive)],
    ids=["valkey", "s3"],
    indirect=True,
)
only_s3 = pytest.mark.parametrize("server", [S3], ids=["s3"], indirect=True)


@pytest.fixture(scope="module", params=[Valkey, S3], ids=["valkey", "s3"])
def server(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def machine(server, tmp_path_factory, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    server.empty()
    nodes = []

    def another(folder=None, **settings):
        folder = folder or tmp_path_factory.mktemp("node")
        nodes.append(Node(folder, **{"remote": server.url} | settings))
        return nodes[-1]

    yield another
    for node in nodes:
        node.store.close()


@pytest.fixture
def link(server, machine, monkeypatch):
    """A link to the server. `link.machine` makes a node behind it."""

    def behind(**settings):
        with monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{link.port}")
            url = server.url.replace(f":{server.port}", f":{link.port}")
            return machine(remote=url, **settings)

    with Link(server.port) as link:
        link.machine = behind
        yield link


@pytest.fixture
def forget(server, capsys, monkeypatch):
    def run(node, salt, *flags):
        monkeypatch.setenv("K3_CACHE_REMOTE", server.url)
        folder = str(node.store.settings.folder)
        status = main(["cache", "forget", "--dir", folder, "--salt", salt, "--json", *flags])
        return status, *json.loads(capsys.readouterr().out).values()

    return run


def note_batches(node):
    """Returns a list that gains the method and the size of each batch that the node sends."""
    client, batches = node.store.remote._client, []
    for name in ("names", "get"):
        method = getattr(client, name)
        setattr(client, name, lambda b, n=name, m=method: batches.append((n, len(b))) or m(b))
    return batches


def drop_marks(node, hashes):
    """Leaves a prompt on the remote tier as releases with no marks did."""
    remote, keys = node.store.remote, node.cache.keys(hashes)
    listed = zip(keys, remote.names(keys), strict=True)
    remote.delete_batch([(k, name) for k, names in listed for name in names if name[:3] == "m1."])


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


@mostly_valkey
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
    elsewhere = machine()
    wait_for(lambda: elsewhere.find(before).restorable, "the failed upload to be tried again")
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
            server.client().config_set("maxmemory", 1)
            node.save(prompt(2))
            assert node.faults() == {("remote", "remote_refused")}
        with Node(tmp_path / "c", remote=server.url) as node:
            assert node.resume(prompt(1)) == 1


@mostly_valkey
def test_a_long_prompt_costs_few_round_trips(machine):
    hashes, writer = prompt(*range(300)), machine()
    writer.save(hashes[:70])
    writer.save(hashes)
    cases = [
        (hashes, Match(300, 300), 1),
        (prompt(*range(309)), Match(300, 300), 4),
        (hashes[:299], Match(70, 299), 3),
        (prompt(*range(69), *[999] * 200), Match(0, 69, "no_snapshot"), 5),
        (prompt(*range(1, 301)), Match(0, 0, "not_stored"), 1),
    ]
    batches = note_batches(reader := machine())
    for asked, match, round_trips in cases:
        batches.clear()
        assert reader.find(asked) == match
        sizes = [size for _, size in batches]
        assert (len(sizes) <= round_trips, sum(sizes) <= 32) == (True, True), sizes

    assert reader.restore(hashes[:70]) is None  # from which it learns how pages are cut
    shutil.rmtree(reader.store.disk.folder.path)
    reader.store.disk.open(reader.store.identity)
    batches.clear()
    assert reader.restore(hashes) is None
    assert [size for name, size in batches if name == "names"] == [1]  # the snapshot's parts
    reads = [size for name, size in batches if name == "get"]
    assert (sum(reads), len(reads) < 40) == (301, True)


@mostly_valkey
def test_pages_that_are_cut_differently_along_a_prompt(machine):
    hashes = prompt(*range(30))
    machine().save(hashes[:11], ranks_of(pp=3))
    machine().save(hashes[:21], ranks_of(tp=2))
    machine().save(hashes, ranks_of(pp=2))
    reader = machine()
    assert reader.resume(hashes) == 30
    assert reader.faults() == set()


def test_what_format_1_left_on_a_remote_still_restores(server, machine, tmp_path):
    for path in STORE.rglob("*.k3c"):
        header = parse_header(record := path.read_bytes())[0]
        server.put(header.key.hex(), header.region.name, record)
    identity, layout = describe_checkpoint(TINY, tmp_path, "float32")
    reader, local = machine(identity=identity, layout=layout), tmp_path / "local"
    assert reader.find(HASHES) == Match(1, 1)
    restore, *values = reader.start_restore(HASHES, Rank(range(9)))
    with Node(shutil.copytree(STORE, local), identity, layout) as node:
        from_disk, *expected = node.start_restore(HASHES, Rank(range(9)))
        assert (restore.wait(), from_disk.wait()) == (True, True)
    torch.testing.assert_close(values, expected, rtol=0, atol=0)


@mostly_valkey
def test_a_snapshot_with_no_hint_is_found_even_after_its_prompt_goes_on(machine):
    hashes, old = prompt(*range(80)), machine()
    old.save(hashes[:5])
    old.save(hashes[:70])
    drop_marks(old, hashes)
    assert machine().find(hashes[:69]) == Match(5, 69)
    machine().save(hashes, salt="")
    assert machine().find(hashes[:79]) == Match(70, 79)


@mostly_valkey
def test_a_snapshot_is_stored_after_a_remote_restore_larger_than_the_queue(machine):
    hashes, ranks = prompt(*range(41)), ranks_of(tp=2)
    machine().save(hashes[:40])
    node = machine()
    for rank in ranks:
        node.on(rank)._saver.queue_limit = 20_000  # one page and half a snapshot take 17,000
    assert node.resume(hashes, ranks) == 40
    for rank in ranks:
        node.save(hashes, [rank])
    assert node.faults() == set()
    assert machine(node.store.settings.folder, remote=None).resume(hashes) == 41


@only_valkey
def test_pages_that_only_ram_and_the_remote_have_go_back_to_disk(machine):
    hashes, node = prompt(*range(41)), machine(ram_bytes=1 << 20)
    node.save(hashes[:40])
    prune(node.store.disk.folder, max_bytes=0)
    node.on()._saver.queue_limit = 30_000  # one page and a snapshot
    assert (node.resume(hashes), node.last_tier) == (40, "ram")
    node.save(hashes)
    assert node.faults() == set()
    assert machine(node.store.settings.folder, remote=None).resume(hashes) == 41


@only_valkey
def test_uploads_that_find_the_queue_full_are_made_later(machine, link, monkeypatch):
    monkeypatch.setattr("k3_plugin.cache.transfer.upload._PAUSE_SECONDS", 0)
    node, prompts = link.machine(), [prompt(n) for n in range(4)]
    node.on()
    assert node.store.flush()
    monkeypatch.setattr("k3_plugin.cache.transfer.work_queue._MAX_JOBS", 3)
    link.is_open.clear()
    for hashes in prompts:
        node.save(hashes, flush=False)
        assert node.store.disk_queue.wait(60)
    node.on()._saver.uploader.catch_up_if_due()  # which finds it full too
    assert ("remote", "queue_full") in node.faults()
    link.is_open.set()
    elsewhere = machine()
    wait_for(lambda: all(elsewhere.find(hashes).restorable for hashes in prompts), "uploads", 20)


@only_valkey
def test_what_is_forgotten_as_it_waits_is_not_uploaded_from_ram(server, machine, forget):
    node, let_go = machine(ram_bytes=1 << 20), Event()
    node.store.ram.clear = lambda: None  # as in the second before the server notices
    node.store.remote_queue.submit(let_go.wait)
    node.save(prompt(1, 2, salt="a"), salt="a", flush=False)
    assert node.store.disk_queue.wait(60)
    assert forget(node, "a")[:2] == (0, {"disk": 3, "remote": 0})
    let_go.set()
    assert node.store.flush()
    assert (server.contents(), node.faults()) == ({}, set())


def test_a_stalled_remote_delays_no_disk_and_the_next_start_finishes(machine, link, caplog):
    prompts, first = [prompt(n, 2, 3) for n in range(3)], link.machine()
    link.is_open.clear()
    for hashes in prompts:
        first.save(hashes, ranks_of(tp=2, pp=2), flush=False)
    assert first.store.disk_queue.wait(60)
    assert first.cache.look_up(first.cache.keys(prompts[0])).wait() == Match(3, 3)
    assert first.cache.look_up(first.cache.keys(prompt(0, 2, 3, 4))).wait() == Match(3, 3)
    first.cache.close(seconds=0)
    assert "which the next start will finish" in caplog.text
    assert statistics(first.store.disk.folder)["snapshots_to_upload"] == 3
    assert machine().find(prompts[2]).stored == 0

    link.is_open.set()
    second = link.machine(folder=first.store.settings.folder)
    second.on()  # one rank, where there were four
    wait_for(lambda: not statistics(second.store.disk.folder)["snapshots_to_upload"], "uploads")
    assert [machine().resume(hashes) for hashes in prompts] == [3, 3, 3]


def test_forget_deletes_one_salt_from_every_tier(server, machine, forget):
    ours = [prompt(1, 2, salt="a"), prompt(1, 2, 3, salt="a"), prompt(7, salt="a")]
    others = {"b": prompt(1, 2, salt="b"), "": prompt(1, 2)}
    here, there = machine(ram_bytes=1 << 20), machine()
    for salt, hashes in others.items():
        here.save(hashes, salt=salt)
    before = server.contents()
    for hashes in ours[:2]:
        here.save(hashes, ranks_of(tp=2), salt="a")
    there.save(ours[2], salt="a")
    assert here.store.ram.size

    nothing = {"disk": 0, "remote": 0}
    assert forget(here, "a") == (0, {"disk": 3 + 4, "remote": 3 + 4 + 2}, nothing)
    assert server.contents() == before
    wait_for(lambda: not here.store.ram.size, "the RAM tier to be emptied")
    assert [here.find(hashes).stored for hashes in ours] == [0, 0, 0]
    assert [here.resume(hashes) for hashes in others.values()] == [2, 2]
    assert forget(there, "a") == (0, {"disk": 2, "remote": 0}, nothing)


@mostly_valkey
def test_forget_says_what_it_cannot_attribute(server, machine, forget, caplog):
    node, rebuilt, unmarked = machine(), prompt(1, salt="a"), prompt(2, salt="a")
    node.save(rebuilt, salt="a")
    (node.store.disk.folder.path / "index.sqlite").unlink()  # so only the remote tier knows
    node.save(unmarked, salt="a")
    drop_marks(node, unmarked)  # so only the disk knows
    node.save(prompt(3, 4, salt="a"))  # neither knows
    machine(secret=SECRET).save(prompt(5, salt="a"), salt="a")

    assert forget(node, "a") == (1, {"disk": 4, "remote": 4}, {"disk": 3, "remote": 3 + 2})
    assert "--and-unattributed deletes them" in caplog.text
    everything = forget(node, "a", "--and-unattributed")
    assert everything == (0, {"disk": 3, "remote": 5}, {"disk": 0, "remote": 0})
    assert server.contents() == {}


@only_s3
def test_notes_and_marks_of_version_1(server, machine, forget, tmp_path):
    """Never regenerate the fixture. It is a folder that owed an upload, and the upload's marks."""
    server.url = "s3://cache/notes"
    hashes, node = prompt(1, 2, salt="a"), machine(shutil.copytree(NOTES, tmp_path / "cache"))
    node.on()
    assert node.store.flush()
    marks = [[*place] for place, value in sorted(server.contents().items()) if not value]
    assert marks == json.loads((NOTES / "marks.json").read_text())
    assert machine().resume(hashes) == 2
    assert forget(node, "a") == (0, {"disk": 3, "remote": 3}, {"disk": 0, "remote": 0})


@only_s3
def test_s3_is_asked_again_after_each_503(machine, link):
    machine().save(prompt(1, 2))
    node = link.machine()
    link.refusals = 5
    assert node.store.remote.names(node.cache.keys(prompt(1))) != [[]]
    assert (link.refusals, len(link.requests)) == (0, 6)
    link.refusals = 3
    assert node.restore(prompt(1, 2)) is None
    assert node.faults() == set()


class KeyService(BaseHTTPRequestHandler):
    """Hands out the same keys as a container's agent, an instance's metadata and STS each would."""

    KEYS = (("AccessKeyId", "LENT"), ("SecretAccessKey", "x"), ("Expiration", "2999-01-01T00:00Z"))

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        text = json.dumps(dict(self.KEYS, Token="t", Code="Success"))
        if self.command == "POST":
            keys = "".join(f"<{k}>{v}</{k}>" for k, v in (*self.KEYS, ("SessionToken", "t")))
            result = "AssumeRoleWithWebIdentityResult"
            text = f"<R><{result}><Credentials>{keys}</Credentials></{result}></R>"
        elif self.command == "PUT" or self.path.endswith("/"):
            text = "role"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_PUT = do_POST = answer

    def log_message(self, *_):
        pass


@only_s3
@pytest.mark.parametrize(
    "source", ["profile", "process", "container", "instance", "web identity", "none"]
)
def test_s3_takes_its_keys_from_awss_chain(server, machine, link, monkeypatch, tmp_path, source):
    service = HTTPServer(("127.0.0.1", 0), KeyService)
    Thread(target=service.serve_forever, args=(0.01,), daemon=True).start()
    local, config = f"http://127.0.0.1:{service.server_port}", tmp_path / "config"
    printed = tmp_path / "keys.json"
    printed.write_text(
        json.dumps({"Version": 1, "AccessKeyId": "test", "SecretAccessKey": PASSWORD})
    )
    lines = {
        "profile": f"aws_access_key_id = test\naws_secret_access_key = {PASSWORD}",
        "process": f"credential_process = cat {printed}",
    }
    config.write_text(
        f"[profile k3]\nregion = eu-north-1\nendpoint_url = http://127.0.0.1:{link.port}\n"
        + lines.get(source, "")
    )
    variables = {
        "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{local}/keys"},
        "instance": {"AWS_EC2_METADATA_DISABLED": "false"},
        "web identity": {
            "AWS_WEB_IDENTITY_TOKEN_FILE": printed,
            "AWS_ROLE_ARN": "arn:aws:iam::1:role/k3",
        },
    }
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    always = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": local, "AWS_ENDPOINT_URL_STS": local}
    always |= {"AWS_CONFIG_FILE": config, "AWS_PROFILE": "k3"}
    for name, value in (always | variables.get(source, {})).items():
        monkeypatch.setenv(name, str(value))

    node = machine()
    try:
        miss = node.find(prompt(1)).miss
    finally:
        node.store.close()
        service.shutdown()
        service.server_close()
    if source == "none":
        assert (miss, link.requests) == ("remote_down", [])
        return
    key = "test" if source in lines else "LENT"
    assert re.search(rf"Credential={key}/\d+/eu-north-1/s3/", link.requests[0])
    assert miss == "not_stored" or key == "LENT"  # the server knows only its own keys


def test_a_path_in_a_valkey_url_is_a_database_and_a_prefix(tmp_path):
    paths = {"": 0, "/tuned": 0, "/tuned/v2/": 0, "/3": 3, "/3/tuned": 3, "/3b": 0}
    with Valkey(tmp_path) as server:
        for number, path in enumerate(paths):
            with Node(tmp_path / str(number), remote=server.url + path) as node:
                assert node.find(prompt(1)).miss == "not_stored"
                node.save(prompt(1))
            with Node(tmp_path / f"other {number}", remote=server.url + path) as node:
                assert node.resume(prompt(1)) == 1
        prefixes = {key[:-64] for key in server.client().scan_iter()}
        assert prefixes == {b"k3:v1:", b"tuned:k3:v1:", b"tuned/v2:k3:v1:", b"3b:k3:v1:"}
        assert server.client().info("keyspace")["db3"]["keys"] == 2
        with pytest.raises(K3Error, match="prefix in K3_CACHE_REMOTE may hold only"):
            Node(tmp_path / "odd", remote=f"{server.url}/{{a}}")


def test_valkey_cluster_through_any_of_its_servers(tmp_path, capsys, monkeypatch):
    hashes = prompt(*range(40), salt="a")
    with valkey_cluster(tmp_path) as shards:
        with Node(tmp_path / "a", remote=f"{shards[0].url}/k3") as writer:
            writer.save(hashes, ranks_of(tp=2), salt="a")
        assert all(shard.client().dbsize() for shard in shards)
        with Node(tmp_path / "b", remote=f"{shards[1].url}/k3") as reader:
            assert (reader.resume(hashes), reader.faults()) == (40, set())
        monkeypatch.setenv("K3_CACHE_REMOTE", f"{shards[2].url}/k3")
        assert main(["cache", "forget", "--dir", str(tmp_path / "b"), "--salt", "a"]) == 0
        assert [shard.client().dbsize() for shard in shards] == [0, 0, 0]
