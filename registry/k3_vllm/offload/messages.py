"""What passes between the scheduler and the workers."""

import socket
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from k3_plugin.cache.api import Fault, Identity, Key, Layout, Parts, Sample, TierLabel


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    """What a worker found at start-up. Only workers see the tensors and the weights."""

    identity: Identity
    layout: Layout
    machine: str
    held: Parts


def this_machine(vllm_config: Any) -> str:
    """Name it. Containers on two machines may have one host name, and Ray has no node ranks."""
    return f"{socket.gethostname()} (node {vllm_config.parallel_config.node_rank})"


class Transfer(NamedTuple):
    """A prefix to load or save, and the blocks that hold it in each of vLLM's cache groups."""

    request_id: str
    chain: list[Key]
    page_blocks: dict[int, list[int]]
    state_blocks: dict[int, int]  # empty if no snapshot is to be saved
    salt: str
    first_page: int = 0  # of a load: the host has those before it
    ends_reply: bool = False


@dataclass
class Jobs(KVConnectorMetadata):
    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)


class Outcome(NamedTuple):
    request_id: str
    tier: TierLabel
    failure: Fault | None


@dataclass
class Report(KVConnectorWorkerMetadata):
    outcomes: list[Outcome]
    samples: list[Sample]

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.outcomes + other.outcomes, self.samples + other.samples)
