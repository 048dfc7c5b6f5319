import json
import os
import re
from functools import partial
from typing import ClassVar

from tests.hosts import drafts
from tests.hosts.options import Answer
from tests.hosts.streams import open_stream

# What a start imports, and so what the fork server imports once.
MODULES = (
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.core",
    "k3_vllm.cpu.worker",
    "k3_vllm.model",
    "k3_vllm.offload.connector",
)


def engine_arguments(options):
    arguments = {}
    if options.dtype:
        arguments["dtype"] = options.dtype
    if options.chunk:
        arguments |= {"max_num_batched_tokens": options.chunk, "max_num_seqs": 16}
    if options.cramped:
        arguments |= {"max_model_len": 512, "num_gpu_blocks_override": 16}
    if options.one_slot:
        arguments |= {"max_num_seqs": 1, "enable_prefix_caching": False}
    if options.tp > 1 or options.pp > 1:
        arguments |= {"tensor_parallel_size": options.tp, "pipeline_parallel_size": options.pp}
    if options.ep:
        arguments["enable_expert_parallel"] = True
    if options.drafts:
        arguments["speculative_config"] = {
            "method": "ngram",
            "num_speculative_tokens": options.drafts,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 3,
        }
    if options.dspark:
        speculation = {"method": "dspark", "model": options.dspark}
        arguments["speculative_config"] = speculation | {"draft_sample_method": "probabilistic"}
    return arguments | options.extra


class Probe:
    """Mixed into each worker."""

    def fill_caches_with_nan(self):
        for layer in self.model_runner.get_model().cache_layers.values():
            for pool in layer.kv_cache if isinstance(layer.kv_cache, tuple) else [layer.pages]:
                pool.fill_(float("nan"))

    def script_drafts(self, scripts):
        """With None, the drafts are n-grams again."""
        runner, count = self.model_runner, self.vllm_config.num_speculative_tokens

        def propose(batch, num_sampled):
            lengths = runner.req_states.total_len[batch.idx_mapping].tolist()
            rows = runner.req_states.all_token_ids
            return [
                drafts.draft(scripts, rows[request, :length].tolist(), length, count)
                for request, length in zip(batch.idx_mapping_np, lengths, strict=True)
            ]

        vars(runner.drafter).pop("propose", None)
        if scripts is not None:
            runner.drafter.propose = propose

    def take_drafts(self):
        """Each draft since the last call, after the place of its anchor."""
        drafter, states = self.model_runner.drafter, self.model_runner.req_states
        propose, seen = partial(type(drafter).propose, drafter), []

        def propose_and_record(batch, num_sampled):
            proposed = propose(batch, num_sampled)
            anchors = (states.total_len[batch.idx_mapping] - 1).tolist()
            seen.extend([at, *draft] for at, draft in zip(anchors, proposed, strict=True) if draft)
            return proposed

        earlier = getattr(drafter, "seen", [])
        drafter.propose, drafter.seen = propose_and_record, seen
        return earlier

    def untouched_buffers(self):
        """Those that `compat.commit_memory_on_use` made: torch does not own their memory."""
        runner = self.model_runner
        buffers = {"cache": runner.kv_caches[0], "token table": runner.req_states.all_token_ids}
        return [name for name, data in buffers.items() if not data.untyped_storage().resizable()]

    def break_rank(self, rank, part):
        """Makes that rank raise an error when it next uses a part of the model."""
        if self.rank == rank:
            setattr(self.model_runner.get_model().core, part, None)

    def describe(self):
        import torch

        model = self.model_runner.get_model()
        return {
            "overlap": self.vllm_config.scheduler_config.async_scheduling,
            "threads": torch.get_num_threads(),
            "layers": list(model.placement.layers),
            "row_bytes": [
                x.pages[0, 0].nbytes for x in model.cache_layers.values() if hasattr(x, "pages")
            ],
            "expert_groups": model.placement.expert_groups,
            "tensor_ranks": model.placement.tensor.ranks,
            "backends": sorted(
                {layer.get_attn_backend().get_name() for layer in model.cache_layers.values()}
            ),
        }


class Driver:
    def __init__(self, folder, options):
        # In one process, a batch reaches the scheduler whole and steps can be counted.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        from vllm import LLM

        defaults = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 1 << 28}
        defaults["worker_extension_cls"] = f"{__name__}.Probe"
        self.llm = LLM(
            folder,
            disable_log_stats=False,
            **defaults | engine_arguments(options),
        )

    def generate(self, prompts, max_tokens, **sampling):
        return [self._answer(output) for output in self.outputs(prompts, max_tokens, **sampling)]

    def outputs(self, prompts, max_tokens, **sampling):
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(inputs, self._sampling(max_tokens, sampling), use_tqdm=False)

    def generate_with_images(self, prompt, files, max_tokens):
        from PIL import Image

        inputs = {"prompt_token_ids": prompt}
        inputs["multi_modal_data"] = {"image": [Image.open(file) for file in files]}
        # One name for all, which must not make them one image.
        inputs["multi_modal_uuids"] = {"image": ["same"] * len(files)}
        (output,) = self.llm.generate(inputs, self._sampling(max_tokens), use_tqdm=False)
        return self._answer(output)

    def generate_with_preemption(self, prompts, max_tokens):
        engine, finished, preempted = self.llm.llm_engine, {}, set()
        for index, prompt in enumerate(prompts):
            engine.add_request(str(index), {"prompt_token_ids": prompt}, self._sampling(max_tokens))
        while engine.has_unfinished_requests():
            for output in engine.step():
                if output.finished:
                    finished[int(output.request_id)] = self._answer(output)
                elif len(output.outputs[0].token_ids) >= 3 and output.request_id not in preempted:
                    preempted.add(output.request_id)
                    assert engine.reset_prefix_cache(reset_running_requests=True)
        return [finished[index] for index in range(len(prompts))]

    def prompt_logprobs(self, prompt):
        (output,) = self.outputs([prompt], 1, prompt_logprobs=0)
        pairs = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
        return [entry[token].logprob for token, entry in pairs]

    def preemptions(self):
        return self._counter("num_preemptions")

    def script_drafts(self, scripts):
        self.llm.collective_rpc("script_drafts", args=(scripts,))

    def take_drafts(self):
        return self.on_workers("take_drafts")

    def draft_counts(self):
        accepted = self._counter("spec_decode_num_accepted_tokens")
        return accepted, self._counter("spec_decode_num_draft_tokens") - accepted

    def sample(self, prompt, max_tokens, top_k, draws):
        (output,) = self.outputs([prompt], max_tokens, temperature=1, top_k=top_k, n=draws, seed=0)
        return [list(choice.token_ids) for choice in output.outputs]

    def _counter(self, name):
        return sum(m.value for m in self.llm.get_metrics() if m.name == f"vllm:{name}")

    def forget(self):
        assert self.llm.reset_prefix_cache()
        self.llm.collective_rpc("fill_caches_with_nan")

    def geometry(self):
        """The block that H2 speaks of, and the grid that hits land on."""
        cache = self.llm.llm_engine.vllm_config.cache_config
        return {"block": cache.block_size, "hit_unit": cache.prefix_match_unit}

    def ranks(self):
        return self.on_workers("describe")

    def on_workers(self, method, args=()):
        return self.llm.collective_rpc(method, args=tuple(args))

    @staticmethod
    def _sampling(max_tokens, sampling=None):
        from vllm import SamplingParams

        if sampling and "logit_bias" in sampling:  # JSON made its keys strings
            sampling["logit_bias"] = {
                int(key): bias for key, bias in sampling["logit_bias"].items()
            }
        greedy = {"temperature": 0, "logprobs": 0, "ignore_eos": True}
        return SamplingParams(max_tokens=max_tokens, **greedy | (sampling or {}))

    @staticmethod
    def _answer(output):
        (choice,) = output.outputs
        pairs = zip(choice.token_ids, choice.logprobs, strict=True)
        logprobs = [entry[token].logprob for token, entry in pairs]
        return Answer(list(choice.token_ids), logprobs, output.num_cached_tokens)


class Api:
    ENV: ClassVar = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}

    # With these, `complete` reports cached tokens and /metrics is served.
    REPORTING_FLAGS = ("--enable-prompt-tokens-details",)
    # With these, responses are stored and each prompt's `input_ids` are logged.
    CHAT_FLAGS = ("--middleware", "tests.hosts.vllm_probe.PromptLog")

    def __init__(self, http):
        self.http = http

    @staticmethod
    def flags(options):
        words = []
        for name, value in engine_arguments(options).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else value]
        return words

    def complete(self, prompt, max_tokens, salt=None, seed=None):
        """With a seed it samples."""
        sampling = {"seed": seed, "temperature": 1, "top_p": 0.9} if seed else {}
        body = (
            self._body(prompt, max_tokens)
            | sampling
            | {"logprobs": 0, "return_tokens_as_token_ids": True}
        )
        response = self.http.post("/v1/completions", json=body | {"cache_salt": salt})
        assert response.is_success, response.text
        (choice,) = response.json()["choices"]
        cached = (response.json()["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
        return Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"], cached or 0)

    def evict(self):
        """Drop all that the host itself has cached."""
        self.http.post("/reset_prefix_cache").raise_for_status()

    def abandon(self, prompt, max_tokens):
        with self.stream(prompt, max_tokens):
            pass

    def stream(self, prompt, max_tokens):
        return open_stream(self.http, "/v1/completions", self._body(prompt, max_tokens))

    def running(self):
        return self._metric("num_requests_running")

    def preemptions(self):
        return self._metric("num_preemptions_total")

    def accepted_drafts(self):
        return self._metric("spec_decode_num_accepted_tokens_total")

    def leaks(self):
        """What is still held. Once the server is idle, nothing should be."""
        held = {
            name: self._metric(name) for name in ("num_requests_running", "kv_cache_usage_perc")
        }
        return {name: value for name, value in held.items() if value}

    def _metric(self, name):
        (value,) = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.http.get("/metrics").text, re.M)
        return float(value)

    @staticmethod
    def _body(prompt, max_tokens):
        greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return {"prompt": prompt, "max_tokens": max_tokens, **greedy}


class Parser:
    """What the server builds for each chat request."""

    def __init__(self, tokenizer):
        from vllm.parser.parser_manager import ParserManager
        from vllm.plugins import load_general_plugins

        from k3_vllm.chat_routes import use_our_parser

        load_general_plugins()
        use_our_parser()
        self.tokenizer = tokenizer
        self.build = ParserManager.get_parser("kimi_k3", "kimi_k3", enable_auto_tools=True)

    def whole(self, text, ids, thinking, tools):
        parser, request, _ = self._start(thinking, tools)
        reasoning, content, calls = parser.parse(text, request, True, ids)
        return [(reasoning, content, [(i, c.name, c.arguments) for i, c in enumerate(calls or ())])]

    def stream(self, steps, thinking, tools):
        parser, request, prompt = self._start(thinking, tools)
        for number, (text, ids) in enumerate(steps, 1):
            if delta := parser.parse_delta(
                text, ids, request, prompt, finished=number == len(steps)
            ):
                calls = [(c.index, c.function.name, c.function.arguments) for c in delta.tool_calls]
                yield delta.reasoning, delta.content, calls

    def _start(self, thinking, tools):
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        messages = [{"role": "user", "content": "Hi"}]
        request = ChatCompletionRequest(messages=messages, **{"tools": tools} if tools else {})
        options = {"thinking": thinking}
        prompt = self.tokenizer.apply_chat_template(messages, tokenize=True, **options)
        parser = self.build(self.tokenizer, request.tools, chat_template_kwargs=options)
        return parser, request, prompt
