"""The commands. Each module has `USAGE`, `EXAMPLES`, `add_arguments` and `run`."""

import argparse
import logging
import signal
import sys
import textwrap

from aserve.cli import bench, chat, eval, plan, serve
from aserve.cli.flags import underscores_to_dashes
from aserve.core.errors import EngineError, RequestError, StartupError

COMMANDS = {"serve": serve, "chat": chat, "plan": plan, "bench": bench, "eval": eval}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="aserve",
        description="Serve large language models on a CPU or on NVIDIA GPUs.",
        epilog="`aserve COMMAND --help` has that command's flags, and examples.",
    )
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
    arguments, unknown = parser.parse_known_args(list(map(underscores_to_dashes, words)))
    if "command" not in arguments:
        parser.exit(2, parser.format_help())
    if unknown:  # `parse_args` would answer with the usage of `aserve`, not of the command
        arguments.command.error(f"unknown: {' '.join(unknown)}. --help lists the flags.")
    return arguments


def main() -> None:
    arguments = parse(sys.argv[1:])
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    try:
        arguments.run(arguments)
    except (StartupError, EngineError, RequestError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
