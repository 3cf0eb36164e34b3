"""The inner loop of every large product: a few sums of one vector times a few numbers."""

from collections.abc import Callable
from typing import Any

from fasthmm._simd.jit import inline
from fasthmm._simd.symbolic import INT64, Bits, forbid_unrolling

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


def sum_over(count: Bits, terms: Callable[[Bits], list[Any]]) -> list[Any]:
    """Σ terms(i) for i below a `count` of 2 or more, as a loop with its sums in registers."""
    builder = count.builder
    firsts, before = terms(Bits(builder, INT64(0))), builder.block
    builder.branch(body := builder.append_basic_block())
    builder.position_at_end(body)
    starts = [Bits(builder, INT64(1)), *firsts]
    phis = [builder.phi(start.value.type) for start in starts]
    i, *sums = (type(start)(builder, phi) for start, phi in zip(starts, phis, strict=True))
    forbid_unrolling(builder)
    updated = [i + 1, *(total + term for total, term in zip(sums, terms(i), strict=True))]
    for phi, start, update in zip(phis, starts, updated, strict=True):
        phi.add_incoming(start.value, before)
        phi.add_incoming(update.value, builder.block)
    goes_on = builder.icmp_signed("<", updated[0].value, count.value)
    builder.cbranch(goes_on, body, after := builder.append_basic_block())
    builder.position_at_end(after)
    return updated[1:]
