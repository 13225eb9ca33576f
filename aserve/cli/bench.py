"""Measure the throughput and latency of a model, or of any OpenAI-compatible server."""

# Every command imports this module, so what a benchmark needs is imported once one runs.
import argparse
import contextlib
import gc
import os
import re
import resource
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from aserve.cli.flags import add_flags, read_flags
from aserve.cli.serve import KEY_VARIABLE
from aserve.cli.startup import StartupDisplay
from aserve.core.errors import StartupError
from aserve.core.options import Options
from aserve.core.overrides import find_model
from aserve.workers.external import join_launcher

if TYPE_CHECKING:
    from aserve.bench.figures import Point
    from aserve.bench.sweep import Sweep
    from aserve.bench.target import Target
    from aserve.bench.workloads import Workload

USAGE = "TARGET"
EXAMPLES = """
aserve bench HuggingFaceTB/SmolLM2-135M-Instruct --workload cpu-single,cpu-batch
aserve bench http://127.0.0.1:8000 --input-len 1024 --concurrency 1,4,16 --plot sweep.png
# A line is like {"prompt": "Hello", "output_tokens": 32}, or has input_ids or messages.
aserve bench http://127.0.0.1:8000 --dataset requests.jsonl --rate 2,4,8
"""
N = TypeVar("N", int, float)
_SERVER_FLAGS = ("model", "api_key", "wait", "timeout", "no_keep_alive")
_LENGTH_FLAGS = ("input_len", "input_std", "output_len", "output_std")
_MAX_COUNT = 1 << 20
_PLOT_KINDS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("requests").add_argument
    add(
        "--workload",
        metavar="NAME,...",
        help="single, chat, flood, long, agents, cpu-single, cpu-batch or cpu-wide.",
    )
    add("--dataset", type=Path, metavar="FILE", help="JSON lines, each a request.")
    deviation = bounded(float, 0, _MAX_COUNT)
    for side in ("input", "output"):
        add(f"--{side}-len", type=count, metavar="N", help=f"Mean {side} tokens. Default: 128.")
        add(f"--{side}-std", type=deviation, metavar="X", help="Their deviation. Default: 0.")
    add(
        "--prompts",
        choices=["ids", "text", "chat"],
        help="Send token ids, text, or chat messages. Default: ids.",
    )
    heat = bounded(float, 0, 2)
    add("--temperature", type=heat, default=1.0, metavar="X", help="0 is greedy. Default: 1.")
    add("--no-ignore-eos", action="store_true", help="Let a reply end before its length.")

    group = parser.add_argument_group("load")
    add = group.add_mutually_exclusive_group().add_argument
    add("--concurrency", type=_several(count), metavar="N,...", help="Requests open at once.")
    rates = _several(bounded(float, 0.001, 10_000))
    add("--rate", type=rates, metavar="X,...", help="Requests that arrive in a second.")
    add = group.add_argument
    add("--requests", type=count, metavar="N", help="How many to send under each load.")
    meaning = "Of lengths and arrivals. Default: 0."
    add("--seed", dest="workload_seed", type=int, default=0, metavar="N", help=meaning)

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="Write every figure. `-` is standard output.")
    add("--plot", type=Path, metavar="FILE", help="Draw latency against throughput.")

    add = parser.add_argument_group("random checkpoints").add_argument
    add(
        "--write-checkpoint",
        metavar="SHAPE",
        help="Only write dense-0.6b, dense-8b, int4-8b, moe-16b, oss-20b, delta-9b, mamba-9b or "
        "sparse-114b, to the folder TARGET.",
    )
    add("--layers", type=bounded(int, 1, 1000), metavar="N", help="Give it this many layers.")
    add_target_arguments(parser)


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="TARGET", help="A model's name on the hub, its folder, or a server's URL."
    )
    add = parser.add_argument_group("server, for a URL").add_argument
    seconds = bounded(float, 0.001, 1e6)
    add("--model", metavar="NAME", help="The model to ask for. Default: the server's only one.")
    add("--api-key", metavar="TEXT", help=f"The key to send. Default: ${KEY_VARIABLE}.")
    add("--wait", type=seconds, metavar="SECONDS", help="Give the server this long to start.")
    add("--timeout", type=seconds, metavar="SECONDS", help="Longest silence. Default: 600.")
    add("--no-keep-alive", action="store_true", help="Open a connection for each request.")
    add_flags(parser, "engine, for a model", Options)


def run(arguments: argparse.Namespace) -> None:
    if arguments.write_checkpoint is not None:
        return _write_checkpoint(arguments)
    began = time.monotonic()
    import uvloop

    from aserve.bench.workloads import Style

    sweep = _read_sweep(arguments)
    _check_plot(arguments.plot)
    check_writable(arguments.json, arguments.dataset)
    chat = arguments.target.rstrip("/").endswith("/chat/completions")
    form: Any = arguments.prompts or ("chat" if chat else "ids")
    opening = open_target(arguments)
    report: dict[str, Any] = {}
    points: list[Point] = []

    async def measure() -> None:
        async with opening as target:
            style = Style(form, arguments.temperature, not arguments.no_ignore_eos)
            style = await sweep.first_contact(target, style)
            waited = round(time.monotonic() - began, 2)
            print(f"The first reply came after {waited:.1f} s.", file=sys.stderr)
            report.update(target.description, first_reply_s=waited, style=style, seed=sweep.seed)
            async for point in sweep.points(target, style):
                points.append(point)

    try:
        uvloop.run(measure())
    finally:  # Ctrl-C keeps what has been measured
        if points:
            _report(arguments, report, points)
    if failed := sum(point.failed for point in points):
        sys.exit(f"error: {failed} of {sum(point.requests for point in points)} requests failed.")


def open_target(arguments: argparse.Namespace) -> contextlib.AbstractAsyncContextManager["Target"]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # one for each connection
    if re.match(r"\w+://|([\w.-]+|\[.*\]):\d+(/|$)", arguments.target):
        from aserve.bench.remote import remote_target

        _refuse(arguments, Options.__dataclass_fields__, "is for a model, and the target is a URL")
        return remote_target(
            arguments.target,
            model=arguments.model,
            api_key=arguments.api_key or os.environ.get(KEY_VARIABLE),
            wait=arguments.wait or 0,
            silence=arguments.timeout or 600,
            keep_alive=not arguments.no_keep_alive,
        )
    _refuse(arguments, _SERVER_FLAGS, "is for a URL, and the target is a model")
    options = read_flags(arguments, Options)
    join_launcher()
    # On the main thread, where Ctrl-C can end a download.
    find_model(arguments.target, options)
    return _start_model(arguments.target, options)


def bounded(kind: type[N], least: float, most: float) -> Callable[[str], N]:
    def read(text: str) -> N:
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) <= most:
                return value
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {least} to {most}")

    return read


count = bounded(int, 1, _MAX_COUNT)


def check_writable(path: Path | None, *inputs: Path | None) -> None:
    """Refuse a bad output path now, so that a long run's results are not lost at its end."""
    if path is None or str(path) == "-":
        return
    if path.is_dir() or not os.access(path if path.exists() else f"{path.parent}/.", os.W_OK):
        raise StartupError(f"{path} cannot be written. Name a file in a folder that exists.")
    if path.exists() and any(each and each.exists() and path.samefile(each) for each in inputs):
        raise StartupError(f"{path} is an input too. Name another file.")


def write_results(text: str, report: dict[str, Any], path: Path | None) -> None:
    """The text makes way when the JSON goes to standard output."""
    encoded = msgspec.json.format(msgspec.json.encode(report)) + b"\n"
    print(text, file=sys.stderr if str(path) == "-" else sys.stdout, flush=True)
    if str(path) == "-":
        sys.stdout.buffer.write(encoded)
    elif path:
        path.write_bytes(encoded)


@contextlib.asynccontextmanager
async def _start_model(model: str, options: Options) -> AsyncIterator["Target"]:
    from aserve.bench.local import local_target
    from aserve.llm.engine import Engine

    display = StartupDisplay()
    engine = Engine(model, options, on_progress=display.show)
    async with local_target(engine) as target:
        display.summarize(engine)
        target.description["options"] = options
        gc.freeze()  # keeps full garbage collections from walking the imported modules
        yield target


def _read_sweep(arguments: argparse.Namespace) -> "Sweep":
    from aserve.bench.sweep import Sweep
    from aserve.bench.workloads import NAMED, DataSet, Synthetic

    _refuse(arguments, ("layers",), "needs --write-checkpoint")
    workloads: list[Workload]
    if arguments.workload is not None:
        _refuse(arguments, ("dataset", *_LENGTH_FLAGS), "cannot be combined with --workload")
        workloads = [_choose(NAMED, name.strip()) for name in arguments.workload.split(",")]
    elif arguments.dataset:
        others = ("input_len", "input_std", "output_std")
        _refuse(arguments, others, "cannot be combined with --dataset")
        workloads = [DataSet(arguments.dataset, arguments.output_len)]
    else:
        means = arguments.input_len or 128, arguments.output_len or 128
        deviations = arguments.input_std or 0, arguments.output_std or 0
        workloads = [Synthetic("{} in, {} out".format(*means), *means, *deviations)]
    loads = arguments.concurrency or (), arguments.rate or ()
    return Sweep(workloads, *loads, arguments.requests, arguments.workload_seed)


def _check_plot(path: Path | None) -> None:
    if path is None:
        return
    if path.suffix.lower() not in _PLOT_KINDS:
        raise StartupError(f"The name of the plot must end in {' or '.join(_PLOT_KINDS)}.")
    check_writable(path)
    from importlib.util import find_spec

    if not find_spec("matplotlib"):
        raise StartupError("--plot needs matplotlib. Install it, or aserve's `plots` extra.")


def _report(arguments: argparse.Namespace, report: dict[str, Any], points: list["Point"]) -> None:
    from aserve.bench.table import format_remarks, format_table

    lines = [format_table(points), *(line for point in points for line in format_remarks(point))]
    write_results("\n".join(lines), report | {"points": points}, arguments.json)
    if arguments.plot:
        from aserve.bench.plot import write_plot

        write_plot(points, report["model"], arguments.plot)


def _write_checkpoint(arguments: argparse.Namespace) -> None:
    from aserve.bench.checkpoints import write_checkpoint
    from aserve.bench.shapes import CONFIGS

    measuring = ("workload", "dataset", "concurrency", "rate", "json", "plot", *_LENGTH_FLAGS)
    _refuse(arguments, measuring, "cannot be combined with --write-checkpoint")
    config = _choose(CONFIGS, arguments.write_checkpoint)
    layers = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    write_checkpoint(config | layers, Path(arguments.target).expanduser())


def _several(read: Callable[[str], N]) -> Callable[[str], list[N]]:
    return lambda text: [read(each) for each in text.split(",")]


def _choose(choices: dict[str, Any], name: str) -> Any:
    if name not in choices:
        raise StartupError(f"There is no {name!r}. Choose from {', '.join(choices)}.")
    return choices[name]


def _refuse(arguments: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    for name in names:
        if getattr(arguments, name):
            raise StartupError(f"--{name.replace('_', '-')} {reason}.")
