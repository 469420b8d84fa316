"""Runs the benchmarks, saves their rows in load/results, and rewrites the figures of
docs/benchmarks.md, its pages and the README from all that is saved there.

A NAME is that of a part, such as yardstick-1b-int8, or its beginning, such as yardstick. Parts run
in the order given, and without a NAME all do that need no GPU. A result replaces the part's earlier
one. A part that fails keeps that, and the rest go on.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from load.page import results, suite, writer
from load.page.results import ROOT, Result
from load.page.suite import Part
from load.rig import report
from sublet.cpu_backend import machine

CLEAN_UP_S = 60


class Failed(Exception):
    pass


def outcome(part: Part, options: argparse.Namespace) -> report.Outcome:
    """From a process of its own, so that nothing that it loads or leaves affects the next."""
    benchmark, *arguments = part.command.split()
    arguments += ["--work", options.work.absolute()]
    if options.llama_cpp:
        arguments += ["--llama-cpp", options.llama_cpp.absolute()]
    if "--peer vllm" in part.command:
        arguments += ["--vllm", options.vllm.absolute()]
    if options.trace and benchmark == "goodput":
        arguments += ["--trace", options.trace.absolute()]
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, "-m", f"load.{benchmark}", *arguments, "--json", file.name]
        with subprocess.Popen(command, cwd=ROOT) as process:
            try:
                process.wait(60 * options.limit_minutes)
            except subprocess.TimeoutExpired:
                process.terminate()
                raise Failed(f"It took more than {options.limit_minutes:g} minutes.") from None
            finally:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(CLEAN_UP_S)  # it ends its own servers
                process.kill()
        if not (text := file.read()):
            raise Failed(f"It ended with status {process.returncode}, and gave no rows.")
    return msgspec.convert(json.loads(text), report.Outcome)


def measure(part: Part, options: argparse.Namespace) -> Result:
    speeds = [round(each / 1e9) for each in machine.measure()] if part.needs_idle else [None, None]
    commit, started_s = results.commit(), time.monotonic()
    done = outcome(part, options)
    if done.failure is not None:
        raise Failed(done.failure)
    return Result(
        command=f"python -m load.{part.command}",
        date=results.today(),
        commit=commit,
        machine=results.this_machine(part.needs_gpu),
        took_s=round(time.monotonic() - started_s),
        gflops=speeds[0],
        gb_per_s=speeds[1],
        rows=done.rows,
    )


def run(parts: list[Part], options: argparse.Namespace, root: Path) -> dict[str, str]:
    """The causes of the failures, by part. The pages are current after each part."""
    failures = {}
    for index, part in enumerate(parts):
        left = f"about {sum(each.minutes for each in parts[index:]):.0f} minutes to go"
        print(f"\n{time.strftime('%H:%M')} {part.name} ({left})\n", flush=True)
        try:
            results.save(root, part.name, measure(part, options))
        except Failed as failure:
            failures[part.name] = str(failure)
            print(f"{part.name} FAILED: {failure}", flush=True)
        writer.write(root)
    return failures


def print_list(parts: list[Part]) -> None:
    saved = results.load(ROOT)
    for part in parts:
        last = saved.get(part.name)
        when = f"{last.date} {last.commit}" if last else "never run"
        needs = "idle" if part.needs_idle else ""
        print(f"{part.name:26} {part.minutes:4.1f} min {needs:4}  {when:20} load.{part.command}")
    print(f"{'in all':25} {sum(part.minutes for part in parts):5.1f} min")


def main() -> None:
    parser = report.base_parser(__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME")
    add("--list", action="store_true", help="show the parts, and which need an idle machine")
    add("--page", action="store_true", help="only rewrite the figures from the saved results")
    add("--trace", type=Path, metavar="PATH", help="for goodput: a CSV in Azure's form")
    add("--limit-minutes", type=float, default=60, help="for one part (default: %(default)s)")
    options = parser.parse_args()
    parts = suite.chosen(options.names) or [one for one in suite.PARTS if not one.needs_gpu]
    if options.list:
        print_list(parts)
    elif options.page:
        writer.write(ROOT)
    elif failures := run(parts, options, ROOT):
        causes = "".join(f"\n  {name}: {cause}" for name, cause in failures.items())
        sys.exit(f"\nThese failed, and keep their earlier results:{causes}")


if __name__ == "__main__":
    main()
