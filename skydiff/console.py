"""What commands show: tables, JSON and progress."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from operator import length_hint
from typing import Any


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(rows: Sequence[Mapping[str, Any]], *, as_json: bool = False, title: str | None = None) -> None:
    """Print rows that share their keys. Cells are plain text, never markup."""
    if as_json:
        print_json(list(rows))
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(width=None if sys.stdout.isatty() else 200)
    if not rows:
        console.print(Text(f"{title}: none" if title else "none"))
        return
    table = Table(title=Text(title) if title else None, title_justify="left", box=box.SIMPLE_HEAD)
    for name in rows[0]:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in row.values()))
    console.print(table)


@cache
def _standard_error() -> Any:
    """One console for all bars, so that they nest."""
    from rich.console import Console

    return Console(stderr=True)


@contextmanager
def progress_bar(description: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """A bar on standard error, if that is a terminal, and the function that moves it.

    That takes `advance`, `completed`, `total` or `description`. Without a total, the bar shows only that work goes on.
    """
    if not sys.stderr.isatty():
        yield lambda **_: None
        return
    from rich import progress

    label = progress.TextColumn("{task.description}", markup=False)
    columns = label, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    # Redirected output would move from standard output to the bar's stream.
    bars = progress.Progress(*columns, console=_standard_error(), transient=True, redirect_stdout=sys.stdout.isatty())
    with bars:
        yield partial(bars.update, bars.add_task(description, total=total))


def progress[T](items: Iterable[T], description: str, *, total: int | None = None) -> Iterator[T]:
    """Yield the items under a progress bar."""
    with progress_bar(description, total or length_hint(items) or None) as update:
        for item in items:
            yield item
            update(advance=1)
