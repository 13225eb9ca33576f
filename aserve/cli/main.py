"""The commands. Each module has `USAGE`, `EXAMPLES`, `add_arguments` and `run`."""

import argparse
import logging
import signal
import sys
import textwrap

from aserve import __version__
from aserve.cli import bench, chat, doctor, eval, plan, run_batch, serve
from aserve.cli.flags import underscores_to_dashes
from aserve.cli.vllm_command import VllmCommand
from aserve.core.errors import EngineError, RequestError, StartupError
from aserve.core.logs import configure_logs, say

COMMANDS = {
    "serve": serve,
    "chat": chat,
    "plan": plan,
    "doctor": doctor,
    "run-batch": run_batch,
    "bench": bench,
    "eval": eval,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="aserve",
        description="Serve large language models on a CPU or on NVIDIA GPUs.",
        epilog="`aserve COMMAND --help` has that command's flags, and examples.",
    )
    parser.add_argument("-v", "--version", action="version", version=f"aserve {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            usage=f"%(prog)s {module.USAGE} [flags]",
            epilog="examples:" + textwrap.indent(module.EXAMPLES, "  "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, command=command)
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    parser = build_parser()
    if words and (name := words[0]) in ("serve", "run-batch"):  # these take vLLM's flags too
        command = parser.parse_args([name, *COMMANDS[name].USAGE.split()]).command
        vllm = VllmCommand(words[1:], command)
        command.set_defaults(vllm=vllm)
        words = [name, *vllm.words]
    arguments, unknown = parser.parse_known_args(list(map(underscores_to_dashes, words)))
    if "command" not in arguments:
        parser.exit(2, parser.format_help())
    if unknown:  # `parse_args` would answer with the usage of `aserve`, not of the command
        arguments.command.error(f"unknown: {' '.join(unknown)}. --help lists the flags.")
    return arguments


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    try:
        arguments = parse(sys.argv[1:])
        if "log_level" in arguments:
            configure_logs(arguments.log_level, arguments.log_format)
        arguments.run(arguments)
    except (StartupError, EngineError, RequestError) as error:
        say(f"error: {error}", logging.ERROR)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
