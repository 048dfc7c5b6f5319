"""Whatever a client sends, it gets its answer or a 4xx, and the server goes on.

The routes come from each server's own OpenAPI description, and the fields from its own request
classes. So a field that a new host release adds is sent, and a new route fails a test here.
"""

import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from demo import MODEL, quiz
from k3_plugin.chat.tokenizer import K3Tokenizer
from tests.conformance.generated_requests import Generator
from tests.conformance.routes import CLIENT_ROUTES, HELLO, OPERATOR_ROUTES, PROMPT
from tests.hosts.chat import ChatServer, user
from tests.hosts.server import Server

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VOCABULARY_SIZE = 2304
READING = quiz.reading(1, 200)


@pytest.fixture
def server(chat_server):
    yield chat_server
    assert_answers_rightly(chat_server)


@pytest.fixture(scope="module")
def generator(host, chat_server):
    return Generator(host, chat_server.name, chat_server.http.get("/openapi.json").json())


def assert_answers_rightly(server):
    question = READING.questions[0]
    assert server.chat(READING.messages(question), thinking=False).content == question.reply


def post(server, route, body):
    """Sends what Python's `json` writes, which includes NaN and half of a surrogate pair."""
    headers = {"content-type": "application/json", "connection": "close"}
    text = json.dumps({"model": server.name} | body)
    return server.http.post(route, content=text, headers=headers, timeout=120)


def is_hosts_own_5xx(host, request, status):
    """The exceptions, which docs/chat.md lists. They lie in code that a host runs on a GPU too."""
    if status == 501:  # "not implemented" is vLLM's refusal of these routes for K3
        return host == "vllm" and request.route in ("/v1/decisions", "/v1/systemone")
    changed = {path[-1] for path, value in request.changes.items() if value}
    if "allowed_token_ids" in changed and changed & {"response_format", "structured_outputs"}:
        return True  # together they may leave no token to choose
    field = "structured_outputs" if host == "vllm" else "response_format"
    return not isinstance(request.changes.get((field,)), dict | None)


def send(host, server, generator, request):
    """Returns whether the request was accepted. An error may also come inside a stream."""
    print(ascii(request)[:500])  # should the server die, the last of these is the likely cause
    response = post(server, request.route, body := generator.body(request))
    if host == "sglang" and "event: response.failed" in response.text:
        # It words a late refusal as a server's error, so the unstreamed request must get a 400.
        response = post(server, request.route, body | {"stream": False})
        assert response.status_code == 400, f"{request}: {response.text}"
    failed = response.is_server_error or (
        response.is_success and re.search(r'"code": ?5\d\d|"(api|server)_error"', response.text)
    )
    if failed:
        assert is_hosts_own_5xx(host, request, response.status_code), f"{request}: {response.text}"
    return response.is_success


def test_every_route_is_swept_or_left_to_the_operator(host, server, generator):
    paths = generator.description["paths"]
    named = {*CLIENT_ROUTES[host], *OPERATOR_ROUTES[host].split()}
    read_only = {route for route in paths if paths[route].keys() <= {"get", "head"}}
    assert paths.keys() - read_only <= named <= paths.keys()
    for route in read_only - named:
        assert not server.http.get(route).is_server_error, route


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 13))]
)
@pytest.mark.exhaustive_with(host="vllm")
def test_generated_requests_alone_and_mixed(host, server, generator, seed):
    rng = random.Random(seed)
    alone = generator.each_field(rng)
    accepted = [request for request in alone if send(host, server, generator, request)]
    # Most changes must reach the model, and many must be refused, or the sweep shows little.
    for route in (COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"):
        count = sum(request.route == route for request in accepted)
        assert 0.25 < count / len(generator.fields[route]) < 0.95, route

    refused = [request for request in alone if request not in accepted]
    together = [*generator.mixtures(accepted, 80, rng), *rng.sample(refused, 20), *[None] * 4]
    rng.shuffle(together)

    def client(request):
        if request is None:
            assert_answers_rightly(server)
        elif request.route != "/abort_request":  # which may end every other client's request
            send(host, server, generator, request)

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(client, together))


@pytest.mark.exhaustive
def test_generated_requests_under_speculation(host, tmp_path):
    with ChatServer(host, MODEL, tmp_path, drafts=4) as server:
        generator = Generator(host, server.name, server.http.get("/openapi.json").json())
        test_generated_requests_alone_and_mixed(host, server, generator, seed=0)
        assert_answers_rightly(server)
        assert server.api.accepted_drafts() > 0


def test_a_seed_gives_a_reply_that_repeats(server):
    def reply(seed, **options):
        body = {"prompt": "The", "max_tokens": 12, "temperature": 0.8, "seed": seed, **options}
        return post(server, COMPLETIONS, body).json()["choices"][0]["text"]

    for options in ({}, {"top_p": 0.9, "top_k": 20, "min_p": 0.01}):
        assert reply(1, **options) == reply(1, **options)
        assert len({reply(seed, **options) for seed in range(1, 5)}) > 1


def test_seeded_draws_follow_the_models_probabilities(server):
    body = {"prompt": "The", "max_tokens": 1}
    (greedy,) = post(server, COMPLETIONS, body | {"temperature": 0, "logprobs": 4}).json()[
        "choices"
    ]
    weights = {text: math.exp(p / 2) for text, p in greedy["logprobs"]["top_logprobs"][0].items()}
    sampling = {"temperature": 2, "top_k": 4, "n": 120, "seed": 1}
    draws = [
        choice["text"] for choice in post(server, COMPLETIONS, body | sampling).json()["choices"]
    ]
    assert set(draws) <= weights.keys()
    assert len(set(draws)) > 2
    expected = {text: 120 * weight / sum(weights.values()) for text, weight in weights.items()}
    chi_squared = sum((draws.count(text) - n) ** 2 / n for text, n in expected.items())
    assert chi_squared < 21  # p = 1e-4


def with_token_id(host, id_):
    """A request for each field that carries a token id."""
    ids, short = [1, 2, id_], {"prompt": PROMPT, "max_tokens": 2}
    score = "/generative_scoring" if host == "vllm" else "/v1/score"
    scored = {"query": [5], "items": [[6]], "label_token_ids": [7]}
    yield from [
        (COMPLETIONS, short | {"prompt": ids}),
        (COMPLETIONS, short | {"prompt": [[1], ids]}),
        (COMPLETIONS, short | {"stop_token_ids": ids, "min_tokens": 1}),
        (COMPLETIONS, short | {"logit_bias": {id_: 1}}),
        (score, scored | {"query": ids}),
        (score, scored | {"items": [ids]}),
        (score, scored | {"label_token_ids": ids}),
        ("/detokenize", {"tokens": ids}),
    ]
    if host == "vllm":
        yield COMPLETIONS, short | {"allowed_token_ids": ids}
        yield COMPLETIONS, short | {"logprob_token_ids": ids, "logprobs": 3}
    else:
        native = {"input_ids": [5], "sampling_params": {"max_new_tokens": 2}}
        yield "/generate", native | {"input_ids": ids}
        yield "/generate", native | {"token_ids_logprob": ids, "return_logprob": True}
        yield CHAT, {"messages": HELLO, "input_ids": ids, "max_tokens": 2}
        yield "/vertex_generate", {"instances": [{"input_ids": ids}], "parameters": {}}


@pytest.mark.parametrize("id_", [VOCABULARY_SIZE - 1, VOCABULARY_SIZE, 999_999, 2**70, -5])
def test_a_token_id_must_be_in_the_vocabulary(host, server, id_):
    for route, body in with_token_id(host, id_):
        response = post(server, route, body)
        assert response.status_code == (200 if id_ == VOCABULARY_SIZE - 1 else 400), (route, body)


# Each of these once stopped a server, or got a 500.
REFUSED = {
    "vllm": [
        (COMPLETIONS, {"repetition_penalty": 1e39}, "repetition_penalty"),
        (COMPLETIONS, {"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1024"),
        (COMPLETIONS, {"allowed_token_ids": list(range(1025))}, "at most 1024"),
        (COMPLETIONS, {"stop_token_ids": list(range(128)), "min_tokens": 1}, "at most 120"),
        (COMPLETIONS, {"stop_token_ids": list(range(128))}, "the model's end tokens"),
        (CHAT, {"stop": "\ud800"}, "surrogates"),
    ],
    "sglang": [
        ("/generate", {"input_ids": []}, "empty"),
        ("/generate", {"lora_id": ["a"]}, "lora_id"),
        ("/generate", {"return_hidden_states": []}, "return_hidden_states"),
        ("/generate", {"session_params": {"id": "a", "rid": []}}, "rid"),
        ("/generate", {"modalities": ["a"], "sampling_params": {"n": 2}}, "malformed"),
        ("/generate", {"custom_labels": {"a": "b"}}, "custom_labels"),
        ("/vertex_generate", {"parameters": {"a": 1}}, "unexpected keyword"),
        ("/api/chat", {"messages": [{"role": "tool", "content": ""}]}, "answers no call"),
        (CHAT, {"temperature": 1e39, "regex": "yes|no"}, "temperature"),
        (CHAT, {"stop_regex": "("}, "unterminated"),
    ],
}


def test_requests_that_once_failed_get_a_400_with_the_cause(host, server):
    for route, changes, cause in REFUSED[host]:
        response = post(server, route, CLIENT_ROUTES[host][route] | changes)
        assert (response.status_code, cause in response.text) == (400, True), response.text


LONG = "".join(f"line {number} " for number in range(200_000))  # 2.3 MB


def test_a_prompt_far_past_the_context_is_refused_before_it_is_read(server):
    for route, body in [
        (COMPLETIONS, {"prompt": LONG}),
        (CHAT, {"messages": user(LONG)}),
        (CHAT, {"messages": user(LONG), "stream": True}),
        ("/v1/messages", {"messages": user(LONG), "max_tokens": 2}),
        ("/v1/responses", {"input": LONG}),
    ]:
        response = post(server, route, body)
        assert response.status_code == 400, route
        # vLLM refuses this raw prompt itself, by its number of characters.
        assert re.search("the first 400,000 of them|the upper bound for 8192", response.text), route


def test_a_text_past_the_context_can_still_be_counted(server):
    tokenizer = K3Tokenizer(MODEL)
    # Long words keep it under vLLM's own limit for this route, 131,072 tokens.
    word = max(tokenizer.vocabulary.encoding.token_byte_values(), key=len).decode()
    text = word * (850_000 // len(word))
    expected = len(tokenizer.encode(text))
    assert post(server, "/tokenize", {"prompt": text}).json()["count"] == expected > 8192


def test_vllm_truncates_a_long_prompt_from_either_side(host, server):
    if host != "vllm":
        pytest.skip("truncation is a flag of SGLang's server")
    tokenizer = K3Tokenizer(MODEL)
    for route, body, whole in [
        (COMPLETIONS, {"prompt": LONG}, tokenizer.encode(LONG)),
        (CHAT, {"messages": user(LONG)}, tokenizer.apply_chat_template(user(LONG), tokenize=True)),
    ]:
        body |= {"max_tokens": 1, "truncate_prompt_tokens": 200, "return_token_ids": True}
        for side, kept in [(None, whole[-200:]), ("left", whole[-200:]), ("right", whole[:200])]:
            reply = post(server, route, body | {"truncation_side": side}).json()
            assert (reply if route == CHAT else reply["choices"][0])["prompt_token_ids"] == kept


@pytest.mark.sglang
@pytest.mark.exhaustive
def test_sglang_with_flags_to_truncate_and_to_take_embeddings():
    flags = ["--allow-auto-truncate", "--context-length", 512, "--disable-radix-cache"]
    with Server("sglang", MODEL, flags=flags) as server:
        server.wait_until_ready().name = str(MODEL)
        narrow = post(server, "/generate", {"input_embeds": [[0.5]]})
        assert (narrow.status_code, "Each row of input_embeds" in narrow.text) == (400, True)
        body = {"prompt": LONG, "max_tokens": 1, "return_token_ids": True}
        kept = post(server, COMPLETIONS, body).json()["choices"][0]["prompt_token_ids"]
    assert len(kept) > 500
    assert kept == K3Tokenizer(MODEL).encode(LONG)[: len(kept)]
