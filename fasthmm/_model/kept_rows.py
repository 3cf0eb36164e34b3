"""The statistic of a part whose Q function no sums of a fixed size can give."""

from typing import Self

from fasthmm._simd import recordable
from fasthmm._typing import Array


class KeptRows:
    """Blocks of rows, each with its weights from the E-step, which it owns."""

    def __init__(self) -> None:
        self.blocks: list[tuple[Array, Array]] = []

    def __iadd__(self, other: Self) -> Self:
        self.blocks += other.blocks
        return self

    def __imul__(self, factor: float) -> Self:
        for _, weights in self.blocks:
            recordable.scale(weights, factor)
        return self
