"""A suite's results as Markdown: one row for each interface, with `small / large` in its cells."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import takewhile
from textwrap import fill
from typing import NamedTuple

from benchmarks.interfaces.harness import Cost

# Interfaces with no peer that are never slower than this are named in one sentence.
QUICK_S = 0.5


class Result(NamedTuple):
    name: str
    input: str
    cold: Cost | None
    warm: Cost
    peers: dict[str, Cost]


def _paired(small: Sequence[Result], large: Sequence[Result]) -> Iterator[tuple[Result, ...]]:
    names = ([result.name for result in results] for results in (small, large))
    for kind, i, j, k, m in SequenceMatcher(None, *names, autojunk=False).get_opcodes():
        yield from zip(small[i:j], large[k:m], strict=True) if kind == "equal" else zip([*small[i:j], *large[k:m]])


def _inputs(row: Sequence[Result]) -> str:
    """Both inputs, with the words that they end in alike said once."""
    small, large = row[0].input.split(), row[-1].input.split()
    if small == large:
        return row[0].input
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(small[::-1], large[::-1], strict=False))))
    return f"{' '.join(small[: len(small) - shared]).rstrip(',')} / {row[-1].input}"


def _seconds(values: Sequence[float | None]) -> str:
    digits = (None if value is None else 3 if value < 0.095 else 2 if value < 9.95 else 1 for value in values)
    return " / ".join("-" if value is None else f"{value:.{n}f}" for value, n in zip(values, digits, strict=True))


def _peers(row: Sequence[Result]) -> Iterator[str]:
    for name in dict.fromkeys(name for result in row for name in result.peers):
        costs = [result.peers.get(name) for result in row]
        wall, cpu = (_seconds([cost and getattr(cost, kind) for cost in costs]) for kind in ("wall_s", "cpu_s"))
        yield f"{name}: {wall} (CPU {cpu})"


def table(small: Sequence[Result], large: Sequence[Result] = ()) -> str:
    lines, quick = ["| Interface | Input | Cold s | Warm s | CPU s | MB | Peers, warm s |", "|---" * 7 + "|"], []
    slow = {r.name for r in [*small, *large] if r.peers or max(r.warm.wall_s, (r.cold or r.warm).wall_s) >= QUICK_S}
    for row in _paired(small, large):
        if row[0].name not in slow:
            quick += row
            continue
        cells = [
            f"`{row[0].name}`",
            _inputs(row),
            _seconds([result.cold and result.cold.wall_s for result in row]),
            _seconds([result.warm.wall_s for result in row]),
            _seconds([result.warm.cpu_s for result in row]),
            " / ".join(f"{result.warm.peak_mb:.0f}" for result in row),
            "; ".join(_peers(row)),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    if quick:
        slowest = {name: max(r.warm.wall_s for r in quick if r.name == name) for name in [r.name for r in quick]}
        named = ", ".join(f"`{name}` {_seconds([wall_s])}".replace(" ", "\0") for name, wall_s in slowest.items())
        most = max(result.warm.peak_mb for result in quick)
        sentence = f"Under {QUICK_S} s at every size, cold too, in at most {most:.0f} MB; the slowest warm s: {named}."
        lines += ["", fill(sentence, 120).replace("\0", " ")]
    return "\n".join(lines)
