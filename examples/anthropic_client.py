"""Chat through Anthropic's client, and send the reply back with its thought.

vllm serve demo/model        # or: sglang serve --model-path demo/model --port 8000
python examples/anthropic_client.py [URL]
"""

import sys

from anthropic import Anthropic

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = Anthropic(base_url=url.rstrip("/").removesuffix("/v1"), api_key="none")
model = client.models.list().data[0].id

facts = "Alice lives in Oslo. David lives in Athens."
messages = []
for question in ("Where does David live?", "Where does Alice live?"):
    messages.append({"role": "user", "content": question})
    reply = client.messages.create(model=model, system=facts, messages=messages, max_tokens=200)
    messages.append({"role": "assistant", "content": reply.content})
    print(f"answer: {reply.content[-1].text}")
