"""The process that compresses one model, on processor time that nothing else wants."""

import contextlib
import os
import sys
from pathlib import Path

from sublet import errors, system
from sublet.deltas import backbone, finetune
from sublet.errors import SubletError
from sublet.functions.compression import (
    Advanced,
    Finished,
    Int4Task,
    News,
    Order,
    Refused,
    SystemFailed,
)
from sublet.sandbox import child
from sublet.sandbox.child import Channel

LOWEST_NICENESS = 19


class OrderedArtifacts:
    """The few that an order names, and the scratch folder for a new one."""

    def __init__(self, order: Order) -> None:
        self.scratch = Path(order.scratch)
        self._inputs = order.inputs

    def put(self, source: Path, digest: str) -> None:
        source.replace(self.scratch / digest)

    def path(self, digest: str) -> Path:
        return Path(self._inputs.get(digest) or self.scratch / digest)


def compress(order: Order, channel: Channel) -> News:
    def progress(stage: str, done: float) -> None:
        channel.send(Advanced(stage, float(done)))

    task, folder, artifacts = order.task, Path(order.task.folder), OrderedArtifacts(order)
    try:
        if isinstance(task, Int4Task):
            return Finished(
                *backbone.quantize(folder, artifacts, task.text, progress, task.kv_bits)
            )
        stored, _, report = finetune.compress(
            folder,
            task.backbone,
            artifacts,
            text=task.text,
            preset=task.preset,
            max_kl=task.max_kl,
            calibration=Path(task.calibration) if task.calibration else None,
            progress=progress,
        )
    except SubletError as error:
        kind = next(each for each in type(error).__mro__ if hasattr(errors, each.__name__))
        return Refused(kind.__name__, error.message, error.param, error.code)
    except OSError as error:
        return SystemFailed(error.errno, str(error))
    return Finished(stored, report)


def _take_lowest_priority() -> None:
    """Linux keeps a priority for each thread, and numpy has started some already."""
    os.nice(LOWEST_NICENESS)
    with contextlib.suppress(OSError):  # some container runtimes lack the policy
        for thread in Path("/proc/self/task").iterdir():
            os.setpriority(os.PRIO_PROCESS, int(thread.name), LOWEST_NICENESS)
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))


if __name__ == "__main__":
    system.die_with_parent(int(sys.argv[1]))
    parent = child.connect()
    _take_lowest_priority()
    parent.send(compress(parent.receive(Order), parent))
