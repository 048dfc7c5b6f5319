"""Measures the tokens that a step gains with the draft: python -m demo.evaluate_draft"""

import torch
from safetensors.torch import load_file

from demo import DRAFT, MODEL, quiz
from demo.drafting.network import Draft
from demo.drafting.trainer import BLOCK, CONFIG, read_states
from demo.speaker import Speaker
from k3_plugin.chat.xtml import render

_DOCUMENTS, _DOCUMENT_TOKENS = 20, 300


def tokens_a_step(mixed: bool) -> float:
    """Replays greedy replies to unseen questions. A step gains its accepted drafts and one more."""
    speaker = Speaker(MODEL, torch.float32)
    target, vocabulary = speaker.model, speaker.vocabulary
    draft = Draft(CONFIG, target)
    draft.load_state_dict(load_file(DRAFT / "model.safetensors"))
    gained = steps = 0
    for seed in range(_DOCUMENTS):
        reading = quiz.reading(seed, _DOCUMENT_TOKENS)
        messages = reading.messages(reading.questions[0])
        prompt = vocabulary.encode_segments(render(messages, thinking_effort="max"))
        reply = list(speaker.reply(messages).tokens)
        ids = torch.tensor(prompt + reply)
        states = read_states(target, ids, draft.taps, mixed)
        blocks = draft.propose(states, ids, torch.arange(len(prompt), len(ids)), BLOCK)
        at = 0
        while len(due := ids[len(prompt) + at + 1 :][:BLOCK]):
            at += 1 + int((blocks[at, : len(due)] == due).cumprod(0).sum())
            steps += 1
        gained += len(reply) - 1
    return gained / steps


if __name__ == "__main__":
    with torch.no_grad():
        for name, mixed in (("running sums", False), ("mixes", True)):
            print(f"{tokens_a_step(mixed):.1f} tokens a step, reading the {name}")
