"""The inner loop of every large product: a few sums of one vector times a few numbers."""

from collections.abc import Callable
from typing import Any

from fasthmm.kernels.jit import inline
from fasthmm.kernels.symbolic import INT64, Bits

WIDEST = 6  # Six sums of two registers each, a vector and a number fill sixteen registers.


@inline
def tile_width(n_left: int, widest: int) -> int:
    """The width of the next tile. None has less than half of `widest`, or it would idle."""
    if n_left <= widest:
        return n_left
    return widest if 2 * n_left >= 3 * widest else (n_left + 1) // 2


def for_width(width: Bits, widest: int, write_tile: Callable[[int], Any]) -> None:
    """Trace `write_tile` for each width, and run the one for `width`."""
    builder = width.builder
    for each in range(widest // 2, widest + 1):
        with builder.if_then(builder.icmp_signed("==", width.value, INT64(each))):
            write_tile(each)
