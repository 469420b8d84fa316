"""How soon `sublet --help` answers, after one run that leaves the bytecode that an install has."""

import argparse
import os
import statistics
import subprocess
import time
from collections.abc import Iterator

from load.rig import report
from load.rig.rows import Row
from testbed.server import SUBLET

TARGET_MS = 300


def help_ms() -> float:
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    started_s = time.perf_counter()
    subprocess.run([SUBLET, "--help"], stdout=subprocess.DEVNULL, env=environment, check=True)
    return 1000 * (time.perf_counter() - started_s)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    _, *times_ms = (help_ms() for _ in range(1 + options.repeats))
    notes = f"{min(times_ms):.0f} to {max(times_ms):.0f}; {options.repeats} runs"
    yield Row("`sublet --help` (ms)", statistics.median(times_ms), notes, at_most=TARGET_MS)


def main() -> None:
    report.run(rows, report.parser(__doc__, repeats=20).parse_args())


if __name__ == "__main__":
    main()
