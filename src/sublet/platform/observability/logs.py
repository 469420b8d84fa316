"""Keeps keys and users' text out of the log. We log neither, but an exception can quote them."""

import logging
import re
import traceback

KEY = re.compile(r"\b(?:sk-(?:sublet|admin)-|hf_)\w{16,}")
QUOTED = re.compile(r"""["'`].*["'`]""", re.DOTALL)
# These quote only names in the code, or paths.
HARMLESS = (AttributeError, ImportError, NameError, OSError, TypeError)


class RedactingFilter(logging.Filter):
    """For a handler. A traceback becomes `exc_text`, without what its messages quote."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = without_keys(record.getMessage()), None
        if record.exc_info and record.exc_info[1]:
            record.exc_text = without_keys(_describe(record.exc_info[1], set()))
            record.exc_info = None
        return True


def without_keys(text: str) -> str:
    return KEY.sub("[key]", text)


def _describe(error: BaseException, seen: set[int]) -> str:
    seen.add(id(error))
    context = None if error.__suppress_context__ else error.__context__
    causes = [error.__cause__ or context, *getattr(error, "exceptions", ())]
    parts = [_describe(cause, seen) for cause in causes if cause and id(cause) not in seen]
    message = str(error) if isinstance(error, HARMLESS) else QUOTED.sub("[text]", str(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    own = f"Traceback (most recent call last):\n{frames}{type(error).__name__}: {message}"
    return "\n\nThat led to:\n\n".join([*parts, own])
