"""The log's level and format, for the frontend and for the ranks."""

import json
import logging
import sys
from datetime import UTC, datetime


class _JsonLines(logging.Formatter):
    def __init__(self, **constants: object) -> None:
        super().__init__()
        self._constants = constants

    def format(self, record: logging.LogRecord) -> str:
        """A message's named arguments become fields of their own."""
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        line |= {"message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        named = record.args if isinstance(record.args, dict) else {}
        return json.dumps(line | self._constants | named, default=str)


_HANDLER = logging.StreamHandler()


def configure_logs(level: str | None, format: str, **constants: object) -> None:
    """JSON replaces the process's handlers, so that no other library writes a line of text."""
    if level:
        logging.basicConfig()
        logging.getLogger("aserve").setLevel(level.upper())
    if format == "json":
        _HANDLER.stream = sys.stderr
        _HANDLER.setFormatter(_JsonLines(**constants))
        logging.basicConfig(handlers=[_HANDLER], force=True)
        logging.captureWarnings(True)


def logs_json() -> bool:
    return _HANDLER in logging.root.handlers


def say(text: str, level: int = logging.INFO) -> None:
    """A line for whoever started the command, whatever the log's level."""
    if logs_json():
        _HANDLER.handle(logging.LogRecord("aserve", level, "", 0, text, None, None))
    else:
        print(text, file=sys.stderr, flush=True)
