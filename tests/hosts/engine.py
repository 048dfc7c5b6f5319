"""A host's offline engine (`vllm.LLM`, `sglang.Engine`), driven from the test process."""

import json
import select
import socket
import time
from dataclasses import asdict

from tests.hosts.options import Answer, Options
from tests.hosts.process import Child, quick_python

TIMEOUT = 600


class EngineDiedError(Exception):
    pass


class Engine(Child):
    def __init__(self, host, folder, env=None, **options):
        self.host, self.folder = host, folder
        ours, theirs = socket.socketpair()
        command = [quick_python(host, env), "-m", "tests.hosts.driver", host, theirs.fileno()]
        with theirs:
            super().__init__(command, env, pass_fds=[theirs.fileno()])
        self._socket, self._channel = ours, ours.makefile("rw")
        try:
            self._exchange([str(folder), asdict(Options(**options))])
        except BaseException:
            self.stop()
            raise

    def call(self, method, /, **arguments):
        return self._exchange([method, arguments])

    def generate(self, prompts, max_tokens=6, **sampling):
        """One batch, greedy unless `sampling` says otherwise, ignoring the end-of-text token."""
        answers = self.call("generate", prompts=prompts, max_tokens=max_tokens, **sampling)
        assert "A decode step runs slowly" not in self.log
        return [Answer(*answer) for answer in answers]

    def generate_with_images(self, prompt, files, max_tokens=6):
        files = [str(file) for file in files]
        return Answer(
            *self.call("generate_with_images", prompt=prompt, files=files, max_tokens=max_tokens)
        )

    def generate_with_preemption(self, prompts, max_tokens):
        """Like `generate`, but the host preempts running requests part of the way through."""
        before = self.call("preemptions")
        answers = self.call("generate_with_preemption", prompts=prompts, max_tokens=max_tokens)
        assert self.call("preemptions") > before
        return [Answer(*answer) for answer in answers]

    def forget(self):
        """Empty the prefix cache, and fill every slot and page with NaN."""
        self.call("forget")

    def finish(self):
        """Let the script end as a user's would."""
        self._socket.shutdown(socket.SHUT_WR)
        assert self.wait(TIMEOUT) == 0

    def assert_served_by_plugin(self, kernels="cpu"):
        assert "k3-plugin's model serves" in self.log
        assert f"with kernels: {kernels} (" in self.log

    def _exchange(self, message):
        print(json.dumps(message), file=self._channel, flush=True)
        deadline = time.monotonic() + TIMEOUT
        # A dead driver's own children may keep the socket open, so watch the process too.
        while self.process.poll() is None and time.monotonic() < deadline:
            if select.select([self._socket], [], [], 0.2)[0]:
                if line := self._channel.readline():
                    return json.loads(line)
                self.process.wait(30)
        raise EngineDiedError(self.log[-8000:])

    def stop(self):
        super().stop()
        self._channel.close()
        self._socket.close()
