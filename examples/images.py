"""Ask about a picture.

vllm serve demo/model        # or: sglang serve --model-path demo/model --port 8000
python examples/images.py [URL]
"""

import base64
import io
import sys

from openai import OpenAI
from PIL import Image, ImageDraw

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key="none")
model = client.models.list().data[0].id

picture = Image.new("RGB", (112, 112), "white")
ImageDraw.Draw(picture).ellipse((16, 16, 96, 96), "blue")
picture.save(file := io.BytesIO(), "PNG")
data_url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

content = [
    {"type": "image_url", "image_url": {"url": data_url}},
    {"type": "text", "text": "What colour is this?"},
]
reply = client.chat.completions.create(model=model, messages=[{"role": "user", "content": content}])
print(f"answer: {reply.choices[0].message.content}")
