"""Time each Triton op beside its peers, at K3's shapes in bf16."""

import argparse
import os
import sys
import warnings

import torch

from k3_kernels.kernel_set import KernelsUnavailableError
from k3_kernels.triton_runtime import describe

_OPS = ["attn_res", "kda", "mla", "experts"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=_OPS, default=_OPS)
    parser.add_argument(
        "--peers",
        nargs="+",
        default=[],
        metavar="FOLDER",
        help="more folders that hold vllm/, sglang/ or fla/, such as unpacked wheels",
    )
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="check the harness and the peers at tiny sizes, interpreted; nothing is timed",
    )
    options = parser.parse_args()
    sys.path += options.peers
    if options.tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1":
        parser.error("timing needs a GPU and TRITON_INTERPRET unset; --tiny needs neither")

    device = torch.device("cpu" if options.tiny else "cuda")
    try:
        print(f"{describe(device)}; torch {torch.__version__}")
    except KernelsUnavailableError as error:
        parser.error(str(error))

    # Triton reads TRITON_INTERPRET when a kernel is defined, so these imports come late.
    import triton

    from benchmarks.gpu.report import copy_bandwidth, gpu_seconds, report
    from benchmarks.gpu.suite import real_cases, tiny_cases

    if options.tiny:
        warnings.simplefilter("ignore")
        # Peers tune by timing on a GPU. Here any one configuration will do.
        triton.runtime.Autotuner.prune_configs = lambda self, kwargs: self.configs[:1]
        triton.runtime.Autotuner._bench = lambda *args, **kwargs: [0.0] * 3
        cases, timer, bandwidth = tiny_cases(device), None, 0.0
    else:
        cases, timer, bandwidth = real_cases(device), gpu_seconds, copy_bandwidth(device)
        print(f"A copy moves {bandwidth / 1e9:.0f} GB/s, counting reads and writes")

    torch.manual_seed(0)
    with torch.no_grad():
        agreed = [report(build(), timer, bandwidth) for op in options.ops for build in cases[op]]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
