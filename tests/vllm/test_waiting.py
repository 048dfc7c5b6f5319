"""The engine sleeps while its ranks run a step, as they need every core."""

import time

import pytest

pytestmark = pytest.mark.vllm


def test_a_reader_of_vllms_queue_waits_without_spinning(monkeypatch):
    queues = pytest.importorskip("vllm.distributed.device_communicators.shm_broadcast")
    from k3_vllm.compat.cpu import await_replies_asleep

    monkeypatch.setattr(queues, "sched_yield", lambda: pytest.fail("it spins"))
    kind = queues.MessageQueue
    monkeypatch.setattr(kind, "spin_until_readable", kind.spin_until_readable)  # to put it back
    await_replies_asleep()
    writer = kind(1, 1, max_chunk_bytes=1024, connect_ip="127.0.0.1")
    reader = kind.create_from_handle(writer.export_handle(), 0)
    reader._spin_condition.busy_loop_s = 0

    reader.spin_until_readable((), time.monotonic() + 600)
    assert not reader.readable()
    writer.enqueue("reply")
    reader.spin_until_readable((), time.monotonic() + 600)
    assert reader.dequeue() == "reply"
