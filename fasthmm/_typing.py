"""Types that all layers share."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["Array", "ArrayAttribute", "ArrayLike", "Data", "Seed", "Values"]

Array: TypeAlias = NDArray[Any]
# Rows as users hold them: an array, a frame, a list of rows, or a list of sequences.
Data: TypeAlias = ArrayLike | Iterable[object]
# A family's parameter or prior. It is an array once checked, and before that whatever the user
# gave, such as a list or None.
Values: TypeAlias = NDArray[np.float64] | Any
Seed: TypeAlias = int | np.integer | np.random.RandomState | np.random.Generator | None


class ArrayAttribute(Protocol):
    """For editors: a parameter that reads as an array, and takes lists, frames and the like."""

    def __get__(self, estimator: object, owner: type | None = None) -> Array: ...

    def __set__(self, estimator: object, value: object) -> None: ...
