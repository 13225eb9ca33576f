"""Chat with a model in the terminal."""

import argparse
import io
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aserve.cli.flags import add_flags, read_flags
from aserve.cli.startup import MODEL_HELP, StartupDisplay
from aserve.core.errors import RequestError, StartupError
from aserve.core.options import Options
from aserve.workers.external import join_launcher

if TYPE_CHECKING:
    from aserve.llm.llm import LLM

USAGE = "MODEL"
EXAMPLES = """
# Ctrl-C ends a reply, /clear starts a new chat, and Ctrl-D leaves.
aserve chat HuggingFaceTB/SmolLM2-135M-Instruct
# Each line of piped input is one message.
echo "What is the capital of France?" | aserve chat /models/llama --temperature 0
"""
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not drive the terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--system-prompt", metavar="TEXT", help="The system message.")
    parser.add_argument(
        "--temperature", type=float, metavar="X", help="0 is greedy. Default: the model's."
    )
    parser.add_argument("--max-tokens", type=int, metavar="N", help="Most tokens in a reply.")
    add_flags(parser, "engine", Options)


def run(arguments: argparse.Namespace) -> None:
    from aserve.llm.engine import Engine
    from aserve.llm.llm import LLM
    from aserve.llm.params import params_from_keywords

    options = read_flags(arguments, Options)
    sampling = {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens}
    params_from_keywords(sampling)
    join_launcher()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model writes what a terminal may lack
    display = StartupDisplay()
    engine = Engine(arguments.model, options, on_progress=display.show)
    engine.launch()  # on the main thread, where Ctrl-C can end a download
    if engine.pooling:
        raise StartupError(f"{arguments.model} embeds or reranks, and cannot chat.")
    system = [{"role": "system", "content": text} for text in [arguments.system_prompt] if text]
    with LLM._over(engine) as llm:
        display.summarize(engine)
        history = system
        for line in _lines():
            if line == "/clear":
                history = system
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _answer(llm, asked, sampling)}]
            except RequestError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"{error} (/clear starts a new chat.)", file=sys.stderr)


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        import readline  # noqa: F401 (gives `input` editing and history)

        print("Ctrl-C ends a reply, /clear starts a new chat, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line:
            yield line


def _answer(llm: "LLM", messages: list[dict[str, str]], sampling: dict[str, Any]) -> str:
    stream = llm.chat(messages, **sampling)
    thinking = False
    try:
        for token in stream:
            print(_CONTROLS.sub("", token.reasoning), end="", file=sys.stderr, flush=True)
            if thinking and token.text:
                print("\n", file=sys.stderr)
            thinking = not token.text and (thinking or bool(token.reasoning))
            print(_CONTROLS.sub("", token.text), end="", flush=True)
    except KeyboardInterrupt:
        stream.abort()
    print(flush=True)
    return stream.result().text
