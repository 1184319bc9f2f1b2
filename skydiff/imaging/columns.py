"""The base of dataclasses whose fields are the columns of a table."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from skydiff.imaging.exposure import Vector


@dataclass(frozen=True, eq=False)
class Columns:
    x: Vector
    y: Vector

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: np.append(column, vars(other)[name]) for name, column in vars(self).items()})

    @property
    def xy(self) -> Vector:
        return np.column_stack([self.x, self.y])
