"""How a server's processes write their log: as text, or as a JSON object on each line."""

import json
import logging
import os
import re
import sys
import threading
import time
from contextvars import ContextVar
from datetime import UTC, datetime

from sublet.platform.observability.logs import RedactingFilter

REQUEST_ID = re.compile(r"\breq_[0-9a-f]{32}\b")

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_role = "supervisor"


class Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        extra = {"logger": record.name, "exception": record.exc_text}
        return _encode(record.getMessage(), record.levelname.lower(), extra)


def start(role: str) -> None:
    """Send warnings and uncaught exceptions through the log too, so that they are filtered."""
    global _role
    _role = role
    logging.basicConfig()
    handler = logging.root.handlers[0]
    handler.addFilter(RedactingFilter())
    handler.setFormatter(Json() if _is_json() else _text_format())
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: logging.critical("The process failed", exc_info=error)
    threading.excepthook = lambda died: logging.critical("A thread failed", exc_info=died.exc_value)


def line(message: str, level: str = "info") -> str:
    """For what is printed, not logged."""
    if _is_json():
        return _encode(message, level, {})
    return _text_format().format(
        logging.makeLogRecord({"msg": message, "levelname": level.upper()})
    )


def _text_format() -> logging.Formatter:
    formatter = logging.Formatter(f"%(asctime)s {_role} %(levelname)s %(message)s")
    formatter.converter = time.gmtime
    formatter.default_time_format, formatter.default_msec_format = "%Y-%m-%dT%H:%M:%S", "%s.%03dZ"
    return formatter


def _is_json() -> bool:
    """Not from `Settings`, since a refusal of those is logged too."""
    return os.environ.get("SUBLET_LOG_FORMAT") == "json"


def _encode(message: str, level: str, extra: dict[str, str | None]) -> str:
    named = REQUEST_ID.search(message)
    fields = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "level": level,
        "role": _role,
        "message": message,
        "request_id": named[0] if named else request_id.get(),
    }
    return json.dumps({name: value for name, value in (fields | extra).items() if value})
