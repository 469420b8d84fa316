"""Who is to blame when a worker crashes.

A request or a version that was present at two crashes is tried alone. If the worker crashes during
that trial, the version is quarantined, for its own tenant only.
"""

from dataclasses import dataclass

SUSPECT_CRASHES = 2
TRIAL_TOKENS = 8  # a request resumes at or just before the token that crashed
# Even if no trial shows it guilty. A worker that always dies must not keep a client for ever.
MOST_CRASHES = 8
QUARANTINE_S, LONGEST_QUARANTINE_S = 60.0, 3600.0  # it doubles with each conviction


@dataclass
class Record:
    crashes: int = 0  # since it last finished an answer
    quarantine_s: float = QUARANTINE_S / 2
    free_s: float = 0.0


class CrashQuarantine:
    def __init__(self) -> None:
        self._records: dict[int, Record] = {}

    def crashed(self, present: set[int], on_trial: set[int], now_s: float) -> None:
        for version in present:
            self._records.setdefault(version, Record()).crashes += 1
        for version in on_trial:
            record = self._records[version]
            record.quarantine_s = min(2 * record.quarantine_s, LONGEST_QUARANTINE_S)
            record.free_s = now_s + record.quarantine_s

    def finished(self, version: int, now_s: float) -> None:
        if not self.quarantine_left_s(version, now_s):
            self._records.pop(version, None)

    def is_suspect(self, version: int, request_crashes: int) -> bool:
        record = self._records.get(version)
        return max(request_crashes, record.crashes if record else 0) >= SUSPECT_CRASHES

    def quarantine_left_s(self, version: int, now_s: float) -> float:
        record = self._records.get(version)
        return max(0.0, record.free_s - now_s) if record else 0.0
