"""The commands. Each module has `add_arguments(parser)` and `run(arguments)`."""

import argparse
import logging
import signal
import sys

from aserve.cli import bench, chat, eval, plan, serve
from aserve.cli.flags import underscores_to_dashes
from aserve.core.errors import EngineError, RequestError, StartupError

COMMANDS = {"serve": serve, "chat": chat, "plan": plan, "bench": bench, "eval": eval}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="aserve", description="An asyncio LLM serving runtime.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main() -> None:
    arguments = build_parser().parse_args([underscores_to_dashes(word) for word in sys.argv[1:]])
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    try:
        arguments.run(arguments)
    except (StartupError, EngineError, RequestError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
