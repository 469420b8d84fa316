"""A bursty trace, replayed against Sublet and against one transformers process per function."""

import json
import os
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from load.rig import calls, resources
from load.rig.client import random_prompt

MEAN_GAP_BETWEEN_BURSTS_S = 15.0
MEAN_GAP_IN_BURST_S = 0.3
BURST_GOES_ON = 0.5
PROMPT_TOKENS, OUTPUT_TOKENS = 32, 8
SAMPLE_INTERVAL_S = 0.5
# The baseline's processes share the cores, and spinning threads would starve each other.
SLEEPING_THREADS = {"OMP_WAIT_POLICY": "PASSIVE"}


class Arrival(NamedTuple):
    at_s: float
    function: int
    prompt: list[int]


class Replay(NamedTuple):
    mean_ttft_ms: float
    gb_seconds: float
    elapsed_s: float


def bursty(functions: int, duration_s: float, seed: int) -> list[Arrival]:
    """Each function on its own: after a request comes a short gap, or else a long one."""
    draw, arrivals = random.Random(seed), []
    for function in range(functions):
        at_s = draw.uniform(0, min(MEAN_GAP_BETWEEN_BURSTS_S, duration_s))
        while at_s < duration_s:
            arrivals.append(Arrival(at_s, function, random_prompt(PROMPT_TOKENS, str(at_s))))
            in_burst = draw.random() < BURST_GOES_ON
            mean_gap_s = MEAN_GAP_IN_BURST_S if in_burst else MEAN_GAP_BETWEEN_BURSTS_S
            at_s += draw.expovariate(1 / mean_gap_s)
    return sorted(arrivals)


def replay(
    arrivals: list[Arrival], ttft_ms: Callable[[Arrival], float], pss_mb: Callable[[], float]
) -> Replay:
    """Send each request on time whatever the others do, and sum memory until the last answer."""
    started = sampled = time.perf_counter()
    mb_seconds = 0.0

    def sample() -> None:
        nonlocal sampled, mb_seconds
        previous, sampled = sampled, time.perf_counter()
        mb_seconds += pss_mb() * (sampled - previous)

    with resources.every(SAMPLE_INTERVAL_S, sample), ThreadPoolExecutor(len(arrivals)) as callers:
        sent = []
        for arrival in arrivals:
            calls.sleep_until(started + arrival.at_s)
            sent.append(callers.submit(ttft_ms, arrival))
    mean_ttft_ms = statistics.mean(call.result() for call in sent)
    return Replay(mean_ttft_ms, mb_seconds / 1000, time.perf_counter() - started)


class PeftFunction:
    """Starts its process when called, takes one request at a time, and stops after keep-alive."""

    def __init__(self, backbone: Path, dtype: str, adapter: Path) -> None:
        self._command = [sys.executable, "-m", "load.rig.peft_function", backbone, dtype, adapter]
        self._process: subprocess.Popen | None = None
        self._turn = threading.Lock()
        self._used_at = 0.0

    def ttft_ms(self, prompt: list[int]) -> float:
        sent = time.perf_counter()
        with self._turn:
            self._process = self._process or subprocess.Popen(
                self._command,
                env=os.environ | SLEEPING_THREADS,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            print(json.dumps([prompt, OUTPUT_TOKENS]), file=self._process.stdin, flush=True)
            token_times = []
            for _ in range(OUTPUT_TOKENS):
                if not self._process.stdout.readline():
                    raise RuntimeError("The transformers process died.")
                token_times.append(time.perf_counter())
            self._used_at = token_times[-1]
        return 1000 * (token_times[0] - sent)

    def pss_mb(self) -> float:
        process = self._process
        return resources.pss_mb(process.pid) if process else 0.0

    def stop_if_idle(self, for_s: float) -> None:
        if self._turn.acquire(blocking=False):
            if self._process and time.perf_counter() - self._used_at >= for_s:
                self._process.kill()
                self._process.communicate()
                self._process = None
            self._turn.release()


def replay_on_peft(
    arrivals: list[Arrival], backbone: Path, dtype: str, adapters: list[Path], keep_alive_s: float
) -> Replay:
    functions = [PeftFunction(backbone, dtype, adapter) for adapter in adapters]

    def stop_idle() -> None:
        for function in functions:
            function.stop_if_idle(keep_alive_s)

    try:
        with resources.every(SAMPLE_INTERVAL_S, stop_idle):
            return replay(
                arrivals,
                lambda arrival: functions[arrival.function].ttft_ms(arrival.prompt),
                lambda: sum(function.pss_mb() for function in functions),
            )
    finally:
        for function in functions:
            function.stop_if_idle(for_s=0)
