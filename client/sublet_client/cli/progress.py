"""Shows how far an upload or a build has come."""

import contextlib
import sys
import time
from collections.abc import Iterator

from sublet_client.builds import Show
from sublet_client.cli import output

REMIND_EVERY_S = 15.0  # of a long stage, where there is no bar


@contextlib.contextmanager
def progress(subject: str) -> Iterator[Show]:
    """A bar on a terminal. Anywhere else, a line for each stage, and more for a long one."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("", total=1)
    is_terminal = sys.stderr.isatty()
    printed_s = 0.0

    def show(stage: str, done: float) -> None:
        nonlocal printed_s
        description = output.plain(f"{subject}: {stage}")
        is_new = description != bar.tasks[task].description
        if not is_terminal and (is_new or time.monotonic() - printed_s >= REMIND_EVERY_S):
            output.note(description if is_new else f"{description}, {done:.0%}")
            printed_s = time.monotonic()
        bar.update(task, description=description, completed=min(done, 0.99))

    with bar if is_terminal else contextlib.nullcontext():
        yield show
