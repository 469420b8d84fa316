"""Child processes: started, started again when they die or stall, and stopped in order.

Whoever keeps them lives as long as the server does, so this imports next to nothing.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from sublet.platform.observability import log_format

TICK_S = 0.05
FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 30.0
MAX_KILLED_BACKOFF_S = 1.0  # a kill comes from outside, so the next start may well work
STABLE_AFTER_S = 30.0  # a child that ran this long starts again from the first back-off
STOP_GRACE_S = 10.0
LONGEST_START_S = 300.0  # until the first beat: a GPU's libraries are slow to load
# What a parent tells a child, beside the settings.
BEAT_VARIABLE = "SUBLET_BEAT_FD"
LISTENER_VARIABLE = "SUBLET_LISTENER_FD"
CORES_VARIABLE = "SUBLET_CORES"


class Child:
    """A process that plays one of the roles in `sublet.cli.processes.roles`."""

    def __init__(
        self,
        role: str,
        environment: Mapping[str, str],
        files: Sequence[int] = (),
        folder: Path | None = None,
        stall_s: float = 0,
    ) -> None:
        """With `stall_s`, it must write to a pipe that often to show that it makes progress."""
        self.role = role
        self._environment, self._files, self._folder = dict(environment), list(files), folder
        self._stall_s = stall_s
        self._backoff_s = FIRST_BACKOFF_S
        self._restart_at: float | None = None
        if stall_s:
            self._beats, theirs = os.pipe()
            os.set_blocking(self._beats, False)
            self._environment[BEAT_VARIABLE] = str(theirs)
            self._files.append(theirs)
        self._start()

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    @property
    def ending(self) -> str:
        code = self.process.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return f"The {self.role} process {how}"

    def revive(self) -> None:
        """Start the process again if it died, after a wait that doubles while it keeps dying."""
        now = time.monotonic()
        if self.alive:
            self._end_if_stalled(now)
        elif self._restart_at is None:
            # One that had begun to work can evidently start, and calls are waiting for it.
            if now - self._started_at > STABLE_AFTER_S or self._has_beaten:
                self._backoff_s = FIRST_BACKOFF_S
            if self.process.returncode == -signal.SIGKILL:
                self._backoff_s = min(self._backoff_s, MAX_KILLED_BACKOFF_S)
            log(f"{self.ending}. Restarting it in {self._backoff_s:g} s.")
            self._restart_at = now + self._backoff_s
            self._backoff_s = min(2 * self._backoff_s, MAX_BACKOFF_S)
        elif now >= self._restart_at:
            self._restart_at = None
            try:
                self._start()
            except OSError as error:
                log(f"Could not start the {self.role} process: {error}")

    def hear_beats(self) -> bool:
        """Whether it has ever made progress."""
        if self._read_beats():
            self._has_beaten, self._due_at = True, time.monotonic() + self._stall_s
        return self._has_beaten

    def _read_beats(self) -> bool:
        try:
            return bool(self._stall_s and os.read(self._beats, 1 << 16))
        except BlockingIOError:
            return False

    def _end_if_stalled(self, now: float) -> None:
        self.hear_beats()
        if self._stall_s and now > self._due_at:
            log(f"The {self.role} process made no progress for {self._stall_s:g} s.")
            self.process.kill()
            self.process.wait()

    def _start(self) -> None:
        self._read_beats()  # its predecessor's last, which must not count for it
        self._started_at, self._has_beaten = time.monotonic(), False
        self._due_at = self._started_at + LONGEST_START_S
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sublet.cli.processes.roles", self.role, str(os.getpid())],
            env=self._environment,
            cwd=self._folder,
            pass_fds=self._files,
            stdin=subprocess.DEVNULL,
            # Ctrl-C must reach only us, who know the order to stop in. A new session would do
            # that too, but Linux may share the processor by session, whatever the priorities.
            process_group=0,
        )


class Signals:
    """A first request to stop lets the children finish their work. A second kills them."""

    def __init__(self) -> None:
        self.stop_requests = 0
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._request_stop)

    def tick(self) -> bool:
        """Wait a moment, and say whether to go on."""
        time.sleep(TICK_S)
        return not self.stop_requests

    def end(self, children: list[Child], patience_s: float = 0.0) -> None:
        deadline = time.monotonic() + patience_s + STOP_GRACE_S
        for child in children:
            child.process.terminate()
        for child in children:
            while child.alive and self.stop_requests < 2 and time.monotonic() < deadline:
                time.sleep(TICK_S)
            child.process.kill()
            child.process.wait()

    def _request_stop(self, *_: object) -> None:
        self.stop_requests += 1


def log(message: str) -> None:
    # The terminal may have been closed, which is no reason to skip the drain.
    with contextlib.suppress(OSError):
        print(log_format.line(message, "warning"), file=sys.stderr, flush=True)
