"""Use the installed package with nothing but its own dependencies.

The development extra adds packages and holds others back, so pytest cannot see what a user gets.
Run it before that extra is installed: `python -m tests.docs.plain_install`.
"""

import json
import tempfile
from pathlib import Path
from urllib.request import Request, urlopen

from tests.chat_model import fetch_chat_model
from tests.cli.processes import serving

ANSWER = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def fetch(url, body=None):
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=120) as response:
        return response.read().decode()


def ask(server, **fields):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 32, **fields}
    reply = json.loads(fetch(f"{server.url}/v1/chat/completions", body))
    return reply["choices"][0]["message"]["content"]


def check(model, *flags):
    with serving(model, "--device", "cpu", *flags, PYTHONSAFEPATH="1") as server:
        assert "<title>aserve" in fetch(server.url)
        assert "Paris" in ask(server)
        constraint = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}
        assert json.loads(ask(server, response_format=constraint)) == {"city": "Paris"}
        assert "aserve_" in fetch(f"{server.url}/metrics")
        assert json.loads(fetch(f"{server.url}/status"))["restarts"] == 0
    print("Served with", *flags)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = fetch_chat_model(Path(scratch))
        check(model, "--pp", "2")
        check(model, "--tp", "2")
