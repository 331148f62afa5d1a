"""Writing to the terminal. Results go to standard output, and everything else to standard error."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.table import Table

from tilework.system.progress import Progress, silent

QUIET_SECONDS = 0.5  # work that ends sooner shows no bar
COLUMN_GAP = 2


def console(*, stderr: bool = False) -> Console:
    """A console that takes text literally: names come from models, and `[0]` is not a style."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def format_bytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print labelled rows of figures. If the terminal is too narrow, print one column after another."""
    out = console()
    widths = [max(map(cell_len, column)) for column in zip(headings, *rows, strict=True)]
    columns = range(1, len(headings))
    fits = sum(widths) + COLUMN_GAP * len(columns) <= out.width
    for group in [list(columns)] if fits else [[column] for column in columns]:
        table = Table(box=None, padding=(0, 0, 0, COLUMN_GAP), pad_edge=False)
        table.add_column(headings[0], overflow="fold")
        for column in group:
            table.add_column(headings[column], justify="right", overflow="fold")
        for row in rows:
            table.add_row(row[0], *(row[column] for column in group))
        out.print(table)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Yield a progress callback that draws a bar. The bar shows only on a terminal, and only once the work is slow."""
    if not sys.stderr.isatty():
        yield silent
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with _PatientProgress(*columns, console=console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("loading", total=None)

        def update(stage: str, done: int, total: int) -> None:
            # One more than the total, since rich stops the clock of a task that has once been complete.
            bar.update(task, description=f"{stage} {done}/{total}", completed=done, total=total + 1)

        yield update


class _PatientProgress(Bars):
    def get_renderables(self) -> Iterator[Table]:
        yield self.make_tasks_table(task for task in self.tasks if (task.elapsed or 0) >= QUIET_SECONDS)
