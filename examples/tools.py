"""Let the model call a tool, and give it the result.

vllm serve demo/model        # or: sglang serve --model-path demo/model --port 8000
python examples/tools.py [URL]
"""

import json
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key="none")
model = client.models.list().data[0].id


def get_weather(city: str) -> str:
    return json.dumps({"city": city, "sky": "rainy", "temperature": 12})


parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

reply = client.chat.completions.create(model=model, messages=messages, tools=tools)
messages.append(reply.choices[0].message.model_dump(exclude_none=True))
for call in reply.choices[0].message.tool_calls or ():
    print(f"call: {call.function.name}({call.function.arguments})")
    result = get_weather(**json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

reply = client.chat.completions.create(model=model, messages=messages, tools=tools)
print(f"answer: {reply.choices[0].message.content}")
