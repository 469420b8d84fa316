"""Requests that may have crashed a worker run alone at first, one at a time: see quarantine.py."""

import math

from sublet.allocator.placement.quarantine import TRIAL_TOKENS
from sublet.allocator.request import Request

NOTICE_S = 0.05  # for its gateway to hear of the trial, before a crash could cut the message off


class CrashTrials:
    def __init__(self) -> None:
        self.suspects: dict[Request, None] = {}
        self.announced: list[Request] = []  # the worker tells their gateways
        self.begins_s = math.inf
        self._current: Request | None = None
        self._end_tokens = 0

    def current(self, now_s: float) -> Request | None:
        if self._current and self._current.output_tokens >= self._end_tokens:
            self.suspects.pop(self._current, None)
        if self._current not in self.suspects:
            self._current = next(iter(self.suspects), None)
            if self._current:
                self.announced.append(self._current)
                self.begins_s = now_s + NOTICE_S
                self._end_tokens = self._current.output_tokens + TRIAL_TOKENS
        return self._current
