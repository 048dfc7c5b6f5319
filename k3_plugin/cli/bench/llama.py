"""The same cases in llama.cpp, by its own programs."""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from k3_plugin.cli.bench.cases import STEPS, Case
from k3_plugin.errors import K3Error


@dataclass(frozen=True)
class Llama:
    programs: Path
    gguf: Path
    threads: int

    def tokens_per_second(self, case: Case) -> float:
        if case.sequences > 1:
            sizes = ["-c", 4096, "-npp", 1, "-ntg", STEPS, "-npl", case.sequences]
            output = self._run("llama-batched-bench", *sizes, "--output-format", "jsonl")
            (speed,) = re.findall(r'"speed_tg": ([\d.]+)', output)
            return float(speed)
        sizes = ["-p", case.prompt_tokens, "-n", 0 if case.prompt_tokens else STEPS]
        # Its warm-up is the whole case once more, which a long prefill can do without.
        warm_up = ["--no-warmup"] if case.is_long else []
        output = self._run("llama-bench", *sizes, *warm_up, "-r", 1, "-o", "jsonl")
        (line,) = re.findall(r"^\{.*", output, re.MULTILINE)
        return float(json.loads(line)["avg_ts"])

    def divergence(self, prompt: list[int], exact: Tensor) -> dict[str, float]:
        """Measures the divergence from `exact`, the log-probabilities at `divergence.SCORED`."""
        floor = exact.amax(-1, keepdim=True) - 16
        levels = ((exact - floor).clamp(min=0) * 65535 / 16).round().numpy().astype("<u2")
        with tempfile.NamedTemporaryFile() as file:
            # What `llama-perplexity --kl-divergence-base` writes: one chunk, in 16-bit levels.
            file.write(
                b"_logits_" + np.array([len(prompt), exact.shape[1], 1, *prompt], "<i4").tobytes()
            )
            for row, lowest in zip(levels, floor.flatten().tolist(), strict=True):
                file.write(np.array([16 / 65535, lowest], "<f4").tobytes())
                file.write(np.pad(row, (0, len(row) % 2)).tobytes())
            file.flush()
            flags = ["-c", len(prompt), "-b", len(prompt), "--kl-divergence-base", file.name]
            output = self._run("llama-perplexity", *flags, "--kl-divergence")
        if len(found := dict(re.findall(r"(Mean|Median) +KLD: +(\S+)", output))) < 2:
            raise K3Error(f"llama-perplexity gave no divergence. It ended:\n{output[-2000:]}")
        return {name.lower(): float(value) for name, value in found.items()}

    def _run(self, name: str, *flags: object) -> str:
        command = map(str, [self.programs / name, "-m", self.gguf, "-t", self.threads, *flags])
        try:
            done = subprocess.run(list(command), capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise K3Error(f"{self.programs / name} cannot be run: {error.strerror}.") from None
        if done.returncode:
            raise K3Error(f"{name} failed. It ended:\n{done.stderr[-2000:]}")
        return f"{done.stdout}\n{done.stderr}"
