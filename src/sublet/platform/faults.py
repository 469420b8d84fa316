"""What a user is told about any exception."""

import contextlib
import errno
import logging
from collections.abc import Iterator

from sublet.errors import SubletError, Unavailable
from sublet.store import bucket, database, disk

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
OUTAGES = (database.OUTAGE, bucket.OUTAGE)

log = logging.getLogger(__name__)


def explain(error: Exception, id: str) -> SubletError:
    """The cause of a bug goes only to the log, under the request's or the build's `id`."""
    if isinstance(error, SubletError):
        return error
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        log.error("%s failed, as the disk is full", id)
        return disk.full()
    log.error("%s failed", id, exc_info=error)
    return SubletError(f"The server failed. Its log has the cause under {id}.")


def is_outage(error: BaseException) -> bool:
    """Whether the database or the bucket is down, so that the same work can succeed later."""
    return isinstance(error, Unavailable) and error.code in OUTAGES


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in DISK_FULL
    return isinstance(error, Unavailable) and error.code == disk.FULL


@contextlib.contextmanager
def despite_outage() -> Iterator[None]:
    """For a step that can be left out."""
    try:
        yield
    except Unavailable as error:
        if not is_outage(error):
            raise
