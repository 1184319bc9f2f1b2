import pytest

from skydiff.web.drawing import Axis


@pytest.mark.parametrize(
    ("start", "end", "count", "labels"),
    [
        (17.91, 18.83, 6, ["18.0", "18.2", "18.4", "18.6", "18.8"]),
        (130, -45, 4, ["0", "50", "100"]),
        (-0.07, 0.07, 5, ["-0.05", "0.00", "0.05"]),
        (-1, 44, 5, ["0", "10", "20", "30", "40"]),
    ],
)
def test_ticks_are_round_numbers_at_their_places(start, end, count, labels):
    ticks = Axis(start, end).ticks(count)
    assert [label for _, label in ticks] == labels
    assert [start + (end - start) * place / 100 for place, _ in ticks] == pytest.approx(
        [float(label) for label in labels], abs=1e-4 * abs(end - start)
    )
