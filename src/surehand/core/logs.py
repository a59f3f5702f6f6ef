"""surehand's logger, in text or JSON.

A record's `fields` are written after its message in text, and as members in JSON.
"""

from __future__ import annotations

import json
import logging
import re
import sys
import sysconfig
from datetime import datetime, timezone

from surehand.core.stdio import ignore_write_errors

logger = logging.getLogger("surehand")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_LIBRARY_FILE = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}/|/(site|dist)-packages/")


class _TextFormatter(logging.Formatter):
    """Indents continuation lines, so that text from a request cannot pose as a record.

    TorchServe acts on worker output that starts with `[PID]` or `[METRICS]`.
    """

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(name)s[%(process)d] %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        first, newline, rest = super().formatMessage(record).partition("\n")
        fields = "".join(f" {name}={value}" for name, value in _fields(record).items())
        return first + fields + newline + rest

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], super().format(record))
        return text.replace("\n", "\n    ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, timezone.utc)
        document = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            document["traceback"] = self.formatException(record.exc_info)
        return json.dumps(document, default=str)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields = getattr(record, "fields", None)
    return fields if isinstance(fields, dict) else {}


class _UsersRoot(logging.Logger):
    """The parent of the user's loggers. It passes on what surehand or the root logger would."""

    def __init__(self) -> None:
        super().__init__("<user>")
        self.propagate = False
        self.addHandler(_Relay())

    @property
    def level(self) -> int:
        return min(logger.level, logging.root.level) or logging.DEBUG

    @level.setter
    def level(self, _: int) -> None:
        """`Logger.__init__` sets a level."""


class _Relay(logging.Handler):
    """Writes a record of the user's code once, however the user or the host has set up logging.

    The root logger's files and services still get the record, but its console handlers do not.
    """

    def emit(self, record: logging.LogRecord) -> None:
        targets = {each for each in logging.root.handlers if not _is_console(each)}
        own = logging.getLogger(record.name)
        # A lower level that is meant for a file does not fill the console too.
        is_for_a_file = record.levelno < logger.level and len(targets) == len(logging.root.handlers)
        if not any(map(_is_console, own.handlers)) and (own.level or not is_for_a_file):
            targets.update(logger.handlers)
        for target in targets:
            if record.levelno >= target.level:
                target.handle(record)


def _is_console(handler: logging.Handler) -> bool:
    return getattr(handler, "stream", None) in (sys.stdout, sys.stderr)


def _adopt_users_loggers() -> None:
    """Give surehand's level and format to the logger of each module that is not a library's.

    Lowering the root logger's level instead would turn on libraries' debug lines and progress bars.
    """
    parent, manager = _UsersRoot(), logging.Logger.manager
    get_logger = manager.getLogger

    def get_and_adopt(name: str) -> logging.Logger:
        found = get_logger(name)
        if found.parent is logging.root and found is not logger:
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and not _LIBRARY_FILE.search(file):
                found.parent = parent
        return found

    manager.getLogger = get_and_adopt  # type: ignore[method-assign]
    for name in list(manager.loggerDict):
        get_and_adopt(name)


def log_to_stderr(log_format: str = "text", level: str = "info") -> None:
    """Set up logging in a server or worker process. A later call changes the format and level."""
    ignore_write_errors()
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
        _adopt_users_loggers()
    logger.handlers[0].setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logger.setLevel(level.upper())
    # A log collector expects the libraries' records and warnings to be JSON too.
    if log_format == "json" and not logging.root.handlers:
        logging.root.addHandler(logger.handlers[0])
        logging.captureWarnings(True)


def share_with_libraries() -> None:
    """Write every library's log records with surehand's handler and level."""
    logging.root.handlers[:] = logger.handlers
    logging.root.setLevel(logger.level)


def logs_json() -> bool:
    return any(isinstance(handler.formatter, _JsonFormatter) for handler in logger.handlers)
