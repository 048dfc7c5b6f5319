"""A plugin for either host, with which each of its processes sees a machine with two NUMA nodes."""

import json
import os
from pathlib import Path
from unittest.mock import patch

from tests import topologies

_FOLDER = "K3_TWO_SOCKETS"


def in_each_case(folder, cases, settle):
    """In a host's process: calls `settle` for each case, and adds the CPUs that it leaves us.

    A case's names in capitals are environment variables.
    """
    pretend(folder)
    os.environ.pop("OMP_NUM_THREADS", None)
    found, every_cpu = [], os.sched_getaffinity(0)
    for case in json.loads(cases):
        with patch.dict(os.environ, {key: case.pop(key) for key in list(case) if key.isupper()}):
            os.sched_setaffinity(0, {0, 1})
            found.append([*settle(**case), sorted(os.sched_getaffinity(0))])
    os.sched_setaffinity(0, every_cpu)
    return found


def variables(folder):
    """Returns those that turn it on. The nodes have one real CPU each: 0 and 1."""
    from tests.vllm.plugins import install  # which needs pytest, and SGLang's environment has none

    topologies.write(folder, topologies.sockets(2, cores=1), hyperthreads=False)
    groups = ("vllm.general_plugins", "sglang.srt.plugins")
    entry_points = "".join(f"[{group}]\ntwo_sockets = {__name__}:pretend\n" for group in groups)
    return install(folder, "two_sockets", entry_points=entry_points) | {_FOLDER: str(folder)}


def pretend(folder=None):
    from k3_plugin.serving import local_weights, sockets
    from k3_plugin.system import machine

    topologies.look_at(root := Path(folder or os.environ[_FOLDER]))
    sockets._SHARED_MEMORY, machine._CGROUPS = root, root  # with room, and with no quota
    sockets.LEAST_DENSE_BYTES, local_weights.LEAST_BYTES = 0, 1
