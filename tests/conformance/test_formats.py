"""Requantised and pruned checkpoints through each host, and Kimi Linear's own chat."""

import json
import shutil

import pytest
import tiktoken
from tiktoken.load import load_tiktoken_bpe

from benchmarks import make_kimi_linear
from demo import MODEL
from k3_plugin.chat.vocabulary import SPLIT_PATTERN
from tests import kimi_linear
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_right, reference_logprobs, tokens
from tests.hosts.tiered import TieredServer
from tests.quantized import with_twin

pytestmark = pytest.mark.filterwarnings("ignore:A dense weight in")

# The release's markers, at their offsets from the last ordinary token.
ORDINARY = 2048
MARKERS = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 4: "<|im_assistant|>"}
MARKERS |= {10: "<|im_system|>", 17: "<|im_middle|>", 254: "[UNK]", 255: "[PAD]"}
TOOL_MARKERS = {11: "<|tool_calls_section_begin|>", 12: "<|tool_calls_section_end|>"}
TOOL_MARKERS |= {13: "<|tool_call_begin|>", 14: "<|tool_call_argument_begin|>"}
TOOL_MARKERS |= {15: "<|tool_call_end|>"}
IDS = {name: ORDINARY + offset for offset, name in (MARKERS | TOOL_MARKERS).items()}
TEMPLATE = """\
{%- if tools %}<|im_system|>tool_declare<|im_middle|>
{{- tools[0].function.parameters | tojson(separators=(",", ":")) }}<|im_end|>{% endif -%}
{%- for message in messages -%}
<|im_{{ message.role }}|>{{ message.role }}<|im_middle|>
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}{{ part["text"] }}{% endfor %}{% endif %}<|im_end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif -%}
"""


def write_as_released(folder):
    """The files of the AWQ build. Its Python code would fail, as it does under transformers 5."""
    sizes = {"vocab_size": ORDINARY + 256, "hidden_size": 64, "moe_intermediate_size": 64}
    ends = {"bos_token_id": IDS["[BOS]"], "eos_token_id": IDS["<|im_end|>"]}
    code = {"AutoConfig": "configuration_kimi.KimiLinearConfig"}
    code |= {"AutoModelForCausalLM": "modeling_kimi.KimiLinearForCausalLM"}
    config = kimi_linear.RELEASED_CONFIG | sizes | ends | {"pad_token_id": IDS["[PAD]"]}
    make_kimi_linear.write(folder, make_kimi_linear.in_int4(config) | {"auto_map": code}, 400_000)

    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "pad", "unk")}
    settings = roles | {
        "added_tokens_decoder": {
            id_: {"content": name, "special": "tool" not in name} for name, id_ in IDS.items()
        },
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    }
    shutil.copy(MODEL / "tiktoken.model", folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for name, content in {"tokenizer_config": settings, "special_tokens_map": roles}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    for name in ("configuration", "modeling", "tokenization"):
        (folder / f"{name}_kimi.py").write_text("raise ImportError('bytes_to_unicode')\n")
    return folder


@pytest.mark.exhaustive_with(host="sglang")
def test_chat_with_kimi_linear_in_int4(host, tmp_path, monkeypatch):
    folder = write_as_released(tmp_path / "model")
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    ranks = load_tiktoken_bpe(str(folder / "tiktoken.model"))
    reserved = set(range(ORDINARY, ORDINARY + 256)) - set(IDS.values())
    markers = IDS | {f"<|reserved_token_{id_}|>": id_ for id_ in reserved}
    words = tiktoken.Encoding(
        "", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=markers
    )
    question = "Is 123 a prime? 你好 " * 12
    turns = "<|im_system|>system<|im_middle|>Be brief.<|im_end|><|im_user|>user<|im_middle|>"
    turns += f"{question}<|im_end|><|im_assistant|>assistant<|im_middle|>"
    prompt = words.encode(turns, allowed_special="all")
    reply = []
    for _ in range(8):
        reply.append(int(reference_logprobs(folder, prompt + reply)[-1].argmax()))
    assert not set(reply) & set(IDS.values())

    flags = ["--tool-call-parser", "kimi_k2", *["--enable-auto-tool-choice"] * (host == "vllm")]
    with TieredServer(host, folder, tmp_path / "cache", flags=flags) as server:

        def chat(**more):
            messages = [{"role": "system", "content": "Be brief."}]
            messages.append({"role": "user", "content": question})
            body = {"model": str(folder), "messages": messages, "max_tokens": 8, "temperature": 0}
            response = server.http.post("/v1/chat/completions", json=body | more)
            assert response.is_success, response.text
            return response

        answer = chat().json()
        assert answer["usage"]["prompt_tokens"] == len(prompt)
        assert answer["choices"][0]["message"]["content"] == words.decode(reply)

        lines = chat(stream=True).text.splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
        assert "".join(delta.get("content") or "" for delta in deltas) == words.decode(reply)

        (ended,) = chat(logit_bias={IDS["<|im_end|>"]: 100}).json()["choices"]
        assert (ended["finish_reason"], ended["message"]["content"] or "") == ("stop", "")

        schema = {"type": "object", "properties": {}}
        tools = [{"type": "function", "function": {"name": "look", "parameters": schema}}]
        declared = (
            '<|im_system|>tool_declare<|im_middle|>{"properties":{},"type":"object"}<|im_end|>'
        )
        with_tools = words.encode(declared + turns, allowed_special="all")
        answer = chat(tools=tools, max_tokens=1, logprobs=True, top_logprobs=1).json()
        assert answer["usage"]["prompt_tokens"] == len(with_tools)
        assert answer["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(
            float(reference_logprobs(folder, with_tools)[-1].max()), abs=1e-3
        )

        server.wait_until_stored(prompt)
        assert server.ask(prompt) == (len(prompt) - 1) // 64 * 64 > 0
        assert "with kernels: cpu (" in server.log
        assert "Weights in int4 (groups of 32) stay packed. Activations are not" in server.log


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("linear-gptq-reordered", {"tp": 2}),
        ("linear-nvfp4", {"pp": 2}),
        ("k3-int4-zeros", {}),
        ("pruned", {"tp": 2, "ep": True}),
    ],
    ids=str,
)
def test_it_answers_as_its_plain_twin_does(host, tmp_path, name, layout):
    folder, twin = with_twin(name, tmp_path)
    prompts = [tokens(70, 1), tokens(3, 2)]
    with Engine(host, folder, **layout) as engine:
        engine.assert_served_by_plugin()
        assert_right(twin, prompts, engine.generate(prompts))


@pytest.mark.exhaustive
@pytest.mark.vllm
@pytest.mark.sglang
def test_nvfp4_restores_from_another_host_and_layout(tmp_path):
    (folder, twin), prompt = with_twin("k3-nvfp4", tmp_path), tokens(200, 1)
    with TieredServer("vllm", folder, tmp_path / "cache") as server:
        assert server.store(prompt) == 0
    with TieredServer("sglang", folder, tmp_path / "cache", tp=2) as server:
        answer = server.api.complete(prompt, 4)
    assert answer.cached == 192
    assert_right(twin, [prompt], [answer])
