"""SGLang's real decode graph runner on a CPU, with a tape of torch ops in place of a CUDA graph.

Like a graph, a tape replays ops on the tensors that they had at capture, and runs none of the
Python around them. It cannot show that Triton kernels or collectives can be captured.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from k3_plugin.serving import recorded_steps

READS_THE_DEVICE = ("aten::_local_scalar_dense", "aten::item", "aten::is_nonzero", "aten::nonzero")


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.name() not in READS_THE_DEVICE, f"{op} would wait for the GPU"
        result = op(*args, **kwargs or {})
        self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, captured in self.calls:
            results = tree_leaves(op(*args, **kwargs))
            for old, new in zip(tree_leaves(captured), results, strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeBackend(BaseGraphBackend):
    supports_shared_read_events = False

    def __init__(self, runner):
        self.runner, self.tapes, self.replays = runner, {}, []

    def capture_session(self, stream):
        return nullcontext()

    def replay_session(self):
        return nullcontext()

    def capture_one(self, shape_key, forward_fn, **unused):
        # A CPU's own recordings play inside C++, where a tape cannot see them. A GPU has none.
        with patch.object(recorded_steps, "MOST_TOKENS", 0), Tape() as tape:
            self.tapes[shape_key] = tape, forward_fn()

    def can_run(self, forward_batch, shape_key):
        return shape_key in self.tapes

    def replay(self, shape_key, forward_batch, **unused):
        self.replays.append([forward_batch.batch_size, shape_key.size])
        tape, output = self.tapes[shape_key]
        tape.replay()
        return output

    def cleanup(self):
        self.tapes.clear()


def capture(scheduler):
    from sglang.srt.model_executor.graph_shared_output import GraphSharedOutput

    runner = scheduler.tp_worker.model_runner
    runner.graph_shared_output = GraphSharedOutput(device=runner.device, max_rows=64)
    with patch.multiple(
        decode_cuda_graph_runner,
        resolve_decode_backend=TapeBackend,
        graph_capture=lambda **_: nullcontext(SimpleNamespace(stream=None)),
        get_or_create_global_graph_capture_stream=lambda: None,
    ):
        runner.decode_cuda_graph_runner = decode_cuda_graph_runner.DecodeCudaGraphRunner(runner)


def release(scheduler):
    """Returns the real and the padded size of each batch that was replayed."""
    runner = scheduler.tp_worker.model_runner
    graphs, runner.decode_cuda_graph_runner = runner.decode_cuda_graph_runner, None
    return graphs.backend.replays
