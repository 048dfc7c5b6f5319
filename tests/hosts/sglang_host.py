import json
import re
import tempfile
import time
from pathlib import Path
from typing import ClassVar

from tests.hosts import sglang_probe
from tests.hosts.options import Answer
from tests.hosts.streams import open_stream
from tests.sglang import own_class

# What a start imports, and so what the fork server imports once.
MODULES = (
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "k3_sglang.models.kimi",
)


def engine_arguments(options):
    arguments = {}
    if options.dtype:
        arguments["dtype"] = options.dtype
    if options.chunk:
        arguments |= {"chunked_prefill_size": options.chunk, "enable_mixed_chunk": True}
    if options.cramped:
        arguments |= {"context_length": 512, "max_total_tokens": 704, "page_size": 8}
        # SGLang admits only what it expects to finish, and is sure of a request with `ignore_eos`.
        # It preempts only if it is hopeful, has small pages and knows no end-of-text token.
        arguments["schedule_conservativeness"] = 0.01
        arguments["json_model_override_args"] = '{"eos_token_id": null}'
    if options.one_slot:
        arguments |= {"max_running_requests": 1, "disable_radix_cache": True}
    if options.tp > 1 or options.pp > 1:
        arguments |= {"tp_size": options.tp, "pp_size": options.pp}
    if options.ep:
        arguments["ep_size"] = options.tp
    if options.drafts:
        arguments["speculative_algorithm"] = "NGRAM"
        arguments["speculative_num_draft_tokens"] = options.drafts + 1
    if options.dspark:
        arguments["speculative_algorithm"] = "DSPARK"
        arguments["speculative_draft_model_path"] = options.dspark
    return arguments | options.extra


def as_answer(output):
    info = output["meta_info"]
    logprobs = [entry[0] for entry in info["output_token_logprobs"]]
    return Answer(output["output_ids"], logprobs, info["cached_tokens"])


class Driver:
    def __init__(self, folder, options):
        from sglang.srt.entrypoints.engine import Engine

        own = options.extra.pop("own_class", False)

        class ProbedEngine(Engine):
            run_scheduler_process_func = staticmethod(
                (own_class if own else sglang_probe).run_scheduler
            )

        # `forget` writes to every page and slot, so there are few of them.
        defaults = {"skip_tokenizer_init": True, "max_total_tokens": 16384}
        if own:
            own_class.choose_as_on_a_gpu()
            defaults |= own_class.ARGUMENTS | (own_class.allow_dspark() if options.dspark else {})
        if not options.one_slot:
            defaults["max_mamba_cache_size"] = 80
        self.engine = ProbedEngine(model_path=folder, **defaults | engine_arguments(options))
        self.world_size, self.retractions = options.tp * options.pp, 0
        self.accepted = self.drafted = 0
        self.greedy = {"temperature": 0, "ignore_eos": not options.cramped}

    def generate(self, prompts, max_tokens, **sampling):
        return [as_answer(output) for output in self.outputs(prompts, max_tokens, sampling)]

    def generate_on(self, replica, prompt, max_tokens, sampling):
        return as_answer(self.outputs([prompt], max_tokens, sampling, routed_dp_rank=replica)[0])

    def generate_with_images(self, prompt, files, max_tokens):
        images = [Path(file).read_bytes() for file in files]
        return as_answer(self.outputs([prompt], max_tokens, {}, image_data=[images])[0])

    def tokens_only(self, prompts, max_tokens):
        """SGLang mixes decodes with a chunk only if none of them wants log-probabilities."""
        outputs = self.outputs(prompts, max_tokens, {}, return_logprob=False)
        return [output["output_ids"] for output in outputs]

    def outputs(self, prompts, max_tokens, sampling, return_logprob=True, **request):
        outputs = self.engine.generate(
            input_ids=prompts,
            sampling_params=self.greedy | {"max_new_tokens": max_tokens} | sampling,
            return_logprob=return_logprob,
            **request,
        )
        self.retractions += sum(output["meta_info"]["num_retractions"] for output in outputs)
        self._count_drafts(outputs)
        return outputs

    def _count_drafts(self, outputs):
        for counts in (output["meta_info"] for output in outputs):
            self.accepted += counts.get("spec_num_correct_drafts", 0)
            self.drafted += counts.get("spec_num_proposed_drafts", 0)

    def script_drafts(self, scripts):
        self.probe("script_drafts", scripts=scripts)

    def take_drafts(self):
        return self.probe("take_drafts")

    def draft_counts(self):
        return self.accepted, self.drafted - self.accepted

    def sample(self, prompt, max_tokens, top_k, draws):
        sampling = {"temperature": 1, "top_k": top_k, "max_new_tokens": max_tokens}
        seeded = [self.greedy | sampling | {"sampling_seed": seed} for seed in range(draws)]
        outputs = self.engine.generate(input_ids=[prompt] * draws, sampling_params=seeded)
        self._count_drafts(outputs)
        return [output["output_ids"] for output in outputs]

    def generate_with_preemption(self, prompts, max_tokens):
        self.probe("retract_every", steps=5)
        try:
            return self.generate(prompts, max_tokens)
        finally:
            self.probe("retract_every", steps=None)

    def prompt_logprobs(self, prompt):
        (output,) = self.outputs([prompt], 1, {}, logprob_start_len=0)
        return [entry[0] for entry in output["meta_info"]["input_token_logprobs"][1:]]

    def preemptions(self):
        return self.retractions

    def flush(self):
        # The last answer arrives before the scheduler has finished the step that overlaps it.
        wait_for(lambda: self.engine.flush_cache().success)

    def forget(self):
        self.flush()
        self.probe("fill_caches_with_nan")

    def geometry(self):
        """The block that H2 speaks of, and the grid that hits land on."""
        return self.probe("geometry")[0]

    def ranks(self):
        return self.probe("describe")

    def probe(self, function, **arguments):
        """Each rank's result of a function in `sglang_probe`, or of one given by its full name."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            self.engine.collective_rpc("probe", function=function, folder=name, arguments=arguments)
            wait_for(lambda: len(list(folder.glob("*.json"))) == self.world_size)
            results = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
        for result in results:
            assert "error" not in result, result["error"]
        return [result["value"] for result in results]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Api:
    ENV: ClassVar = {}

    REPORTING_FLAGS = ("--enable-metrics", "--enable-cache-report")
    CHAT_FLAGS = ("--enable-response-store", "--log-requests", "--log-requests-level", "3")

    def __init__(self, http):
        self.http = http
        self.retractions = []

    @staticmethod
    def flags(options):
        words = []
        for name, value in engine_arguments(options).items():
            flag = f"--{name.replace('_', '-')}"
            words += [flag] if value is True else [flag, value]
        return words

    def complete(self, prompt, max_tokens, salt=None, seed=None):
        body = self._body(prompt, max_tokens) | {"return_logprob": True, "cache_salt": salt}
        if seed:
            body["sampling_params"] |= {"sampling_seed": seed, "temperature": 1, "top_p": 0.9}
        response = self.http.post("/generate", json=body)
        assert response.is_success, response.text
        self.retractions.append(response.json()["meta_info"]["num_retractions"])
        return as_answer(response.json())

    def evict(self):
        """Drop all that the host itself has cached."""
        self.http.post("/flush_cache", params={"timeout": 60}).raise_for_status()

    def abandon(self, prompt, max_tokens):
        with open_stream(self.http, "/generate", self._body(prompt, max_tokens)):
            pass

    def stream(self, prompt, max_tokens):
        body = self._body(prompt, max_tokens)
        body["sampling_params"]["ignore_eos"] = True
        return open_stream(self.http, "/generate", body)

    def running(self):
        return self.http.get("/v1/loads").json()["loads"][0]["num_running_reqs"]

    def preemptions(self):
        return sum(self.retractions)

    def accepted_drafts(self):
        """A request gets one token from its prompt and one from each step. The rest were drafts."""
        text = self.http.get("/metrics").text
        tokens, steps, requests = (
            sum(map(float, re.findall(rf"^sglang:{name}_total{{.*}} (\S+)$", text, re.M)))
            for name in ("generation_tokens", "spec_verify_calls", "num_requests")
        )
        assert steps
        return tokens - steps - requests

    def leaks(self):
        """What is still held. Once the server is idle, nothing should be.

        An idle scheduler also counts its pages and state slots, and dies if any is lost. The
        request at the end shows that it has not.
        """
        (load,) = self.http.get("/v1/loads").json()["loads"]
        names = ("num_running_reqs", "num_waiting_reqs", "num_used_tokens", "token_usage")
        if held := {name: load[name] for name in names if load[name]}:
            return held
        self.complete([1], 1)
        return {}

    @staticmethod
    def _body(prompt, max_tokens):
        sampling = {"temperature": 0, "max_new_tokens": max_tokens}
        return {"input_ids": prompt, "sampling_params": sampling}


class Parser:
    """The server's reasoning parser, and its tool parser if the request has tools."""

    def __init__(self, tokenizer):
        from k3_sglang.compat.parsers import mend_parsers

        mend_parsers()
        self.tokenizer = tokenizer

    def whole(self, text, ids, thinking, tools):
        reasoner, caller = self._start(thinking, tools, streaming=False)
        reasoning, content = reasoner.parse_non_stream(text)
        calls = []
        if caller and caller.has_tool_call(content):
            content, calls = caller.parse_non_stream(content)
        return [(reasoning, content, self._parts(calls))]

    def stream(self, steps, thinking, tools):
        reasoner, caller = self._start(thinking, tools, streaming=True)
        for number, (text, _) in enumerate(steps, 1):
            parts = [reasoner.parse_stream_chunk(text)]
            if finished := number == len(steps):
                parts.append(reasoner.parse_stream_end())
            reasoning, rest = ("".join(filter(None, side)) for side in zip(*parts, strict=True))
            yield reasoning, "", []
            segments = (
                caller.parse_stream_segments(rest, finished=finished) if caller else [(rest, [])]
            )
            for content, calls in segments:
                yield "", content, self._parts(calls)

    def _start(self, thinking, tools, streaming):
        from sglang.srt.entrypoints.openai.protocol import Tool
        from sglang.srt.function_call.function_call_parser import FunctionCallParser
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        options = {"tokenizer": self.tokenizer, "tool_call_parser_active": bool(tools)}
        reasoner = ReasoningParser("kimi_k3", streaming, thinking, **options)
        return reasoner, tools and FunctionCallParser([Tool(**tool) for tool in tools], "kimi_k3")

    @staticmethod
    def _parts(calls):
        return [(call.tool_index, call.name, call.parameters) for call in calls]
