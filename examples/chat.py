"""Stream a thought and an answer from either host's server.

vllm serve demo/model        # or: sglang serve --model-path demo/model --port 8000
python examples/chat.py [URL]
"""

import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key="none")
model = client.models.list().data[0].id

messages = [
    {"role": "system", "content": "Alice lives in Oslo. David lives in Athens."},
    {"role": "user", "content": "Where does David live?"},
]
thought = answer = ""
# With reasoning_effort="none", K3 answers without thinking first.
for chunk in client.chat.completions.create(model=model, messages=messages, stream=True):
    delta = chunk.choices[0].delta.model_dump()
    thought += delta.get("reasoning_content") or ""
    answer += delta["content"] or ""
print(f"thought: {thought}\nanswer: {answer}")
