"""Serve a model over HTTP, with OpenAI's and Anthropic's APIs."""

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable

from aserve.cli.flags import add_flags, read_flags
from aserve.cli.startup import MODEL_HELP, StartupDisplay
from aserve.core.checkpoint import needs_download
from aserve.core.errors import StartupError
from aserve.core.logs import say
from aserve.core.options import Options
from aserve.server.options import ServerOptions
from aserve.workers.external import join_launcher

KEY_VARIABLE = "ASERVE_API_KEY"
USAGE = "MODEL"
EXAMPLES = f"""
aserve serve HuggingFaceTB/SmolLM2-135M-Instruct
aserve serve /models/llama --tp 4 --pp 2 --quantization fp8
# Four replicas of two GPUs each, behind one address.
aserve serve /models/llama --dp 4 --tp 2
# For a network. The variable keeps the key out of the list of processes.
{KEY_VARIABLE}=secret aserve serve /models/llama --host 0.0.0.0
# The flags of `vllm serve` work too. The log names each one that is not needed.
aserve serve /models/llama --dtype half --max_model_len 32k --trust-remote-code
# On two hosts, with a process for each rank. The first serves HTTP.
mpiexec -n 4 --host a:2,b:2 --bind-to none aserve serve /models/llama --pp 4
"""
_FIRST_REQUESTS = {
    "generate": ("chat/completions", '{"messages": [{"role": "user", "content": "Hello"}]}'),
    "embed": ("embeddings", '{"input": "Hello"}'),
    "rerank": ("rerank", '{"query": "A pet", "documents": ["A car", "A cat"]}'),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--config", metavar="FILE", help="Flags in YAML, as `max-model-len: 4096`.")
    add_flags(parser, "server", ServerOptions)
    add_flags(parser, "engine", Options)
    # Deployments written for vLLM set its variable, and must not come up unguarded.
    key = os.environ.get(KEY_VARIABLE) or os.environ.get("VLLM_API_KEY")
    parser.set_defaults(api_key=key or None)


def run(arguments: argparse.Namespace) -> None:
    options, server_options = read_flags(arguments, Options), read_flags(arguments, ServerOptions)
    refuse_shadowed_adapters(options, server_options.names(arguments.model))
    join_launcher()
    logging.getLogger("aserve").setLevel((options.log_level or "info").upper())
    options = arguments.vllm.settle(arguments.model, options)
    display = StartupDisplay()
    # Imported here, since the other commands and `--help` need not wait for them.
    import uvloop

    from aserve.server.listener import listen, warn_if_contained
    from aserve.workers.pool import launch_workers

    fit_process_for_serving()

    def on_ready() -> None:
        display.summarize(engine)
        task = engine.pooling.task if engine.pooling else "generate"
        _invite(listener, task, server_options)
        gc.freeze()  # keeps full garbage collections from walking the imported modules

    async def serve_until_signal() -> None:
        stopping = _first_signal(downloading=lambda: engine.checkpoint is None)
        from aserve.server.lifecycle import serve  # aiohttp loads while the ranks import torch

        capacity = options.dp * options.max_num_seqs + server_options.max_waiting
        await serve(engine, capacity, server_options, listener, on_ready, stopping)

    with listen(server_options) as listener, contextlib.ExitStack() as undo:
        if arguments.host is None:
            warn_if_contained()
        # A download waits for the server instead, so that /live answers meanwhile.
        local = not needs_download(arguments.model, options.revision)
        # One rank starts even before the engine is imported. Several wait for its check of them.
        lone = local and options.ranks == 1 and not options.clustered
        workers = undo.enter_context(launch_workers(options)) if lone else None
        from aserve.llm.engine import Engine

        engine = Engine(arguments.model, options, workers, display.show)
        if local:
            engine.launch()
        try:
            uvloop.run(serve_until_signal())
        finally:
            display.clear()


def refuse_shadowed_adapters(options: Options, names: list[str]) -> None:
    """A request for one of the base model's `names` goes to the base model."""
    for name in names:
        if name in (options.lora_modules or ()):
            raise StartupError(f"An adapter cannot have the base model's name, {name}.")


def fit_process_for_serving() -> None:
    # While a thread renders a huge request, the loop waits this long for the GIL after each call.
    sys.setswitchinterval(0.0005)
    gc.set_threshold(20_000)  # a burst of connections would set off one collection after another
    # Each request logs a line, whose format names no thread, process or source file.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None  # as the logging HOWTO advises under "Optimization"
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # one for each connection


def _invite(listener: socket.socket, task: str, options: ServerOptions) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if options.ssl_certfile else "http"
    url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if options.keys else ""
    route, body = _FIRST_REQUESTS[task]
    say(
        f"Serving at {url}. Open that in a browser, or try:\n"
        f"  curl {url}/v1/{route}{key} -d '{body}'"
    )


def _first_signal(downloading: Callable[[], bool]) -> asyncio.Future[None]:
    """Done at SIGINT or SIGTERM. A second one ends the process there and then, and so does the
    first during a download, which cannot be cancelled."""
    loop = asyncio.get_running_loop()
    stopping: asyncio.Future[None] = loop.create_future()
    heard: list[int] = []

    # Not the loop's own kind of handler, which would have to wait while the ranks are closed.
    def hear(number: int, frame: object) -> None:
        if heard or downloading():
            os._exit(128 + number)  # the ranks see their frontend gone, and follow
        heard.append(number)
        loop.call_soon_threadsafe(stopping.set_result, None)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, hear)
    return stopping
