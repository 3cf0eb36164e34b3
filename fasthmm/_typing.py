"""Types that all layers share."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["Array", "ArrayLike", "Data", "Seed"]

Array: TypeAlias = NDArray[Any]
# Rows as users hold them: an array, a frame, a dict of columns, or a list of sequences.
Data: TypeAlias = ArrayLike | Iterable[object]
Seed: TypeAlias = int | np.integer | np.random.RandomState | np.random.Generator | None
