"""What a process gives up before it runs anything of a tenant's."""

import contextlib
import os
import resource

import psutil

# What a pass may allocate beside its weights and KV: activations, and a scored prompt's logits.
SCRATCH_LIMIT_BYTES = 1 << 30
NOBODY = 65534


def confine(more_bytes: int) -> None:
    """From now on no file or socket can be opened, and memory can grow only so far."""
    data_bytes = psutil.Process().memory_info().data + more_bytes + SCRATCH_LIMIT_BYTES
    limits = {resource.RLIMIT_NOFILE: 0, resource.RLIMIT_DATA: data_bytes}
    for limit, value in limits.items():
        with contextlib.suppress(ValueError):  # already lower
            resource.setrlimit(limit, (value, value))
    if os.getuid() == 0:  # who could raise the limits again
        with contextlib.suppress(OSError):  # a user namespace may have no other user
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)


def forbid_children() -> None:
    """Threads too."""
    resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
