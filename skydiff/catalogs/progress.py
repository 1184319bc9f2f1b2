"""Progress of work that passes over the same rows in stages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skydiff.console import progress_bar

# Called with the name of a stage and the rows that have just passed it.
type Progress = Callable[[str, int], None]


@contextmanager
def row_progress(total: int | None = None) -> Iterator[Progress]:
    """Without a total, the first stage counts the rows for the later ones."""
    passed: dict[str, int] = {}

    def report(stage: str, rows: int) -> None:
        passed[stage] = done = passed.get(stage, 0) + rows
        counted = next(iter(passed.values())) if len(passed) > 1 else None
        update(description=f"{stage}: {done:,} rows", completed=done, total=total or counted)

    with progress_bar("Starting", total) as update:
        yield report
