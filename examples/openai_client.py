"""Talk to `aserve serve` with OpenAI's client: python openai_client.py [URL]"""

import json
import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key=os.environ.get("ASERVE_API_KEY") or "none")
model = client.models.list().data[0].id

for chunk in client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    temperature=0,
    max_tokens=32,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

schema = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
reply = client.chat.completions.create(
    model=model,
    messages=[{"role": "user", "content": "What is the capital of Italy? Answer in JSON."}],
    temperature=0,
    response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}},
)
print(json.loads(reply.choices[0].message.content or ""))
