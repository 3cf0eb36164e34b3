"""Sums of outer products over steps and lanes: Σξ, and the statistics of many families."""

from collections.abc import Callable

from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.memory import Memory
from fasthmm._simd.rows import indices, shifted, take_rows
from fasthmm._simd.symbolic import Bits, Mask, Real
from fasthmm._simd.tiles import WIDEST, for_width, sum_over, tile_width
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import (
    LANES,
    REGISTER,
    count_from,
    flush_subnormals,
    load,
    load_register,
    restore_mode,
    short_loop,
    splat_register,
    store,
    total,
)
from fasthmm._typing import Array

TILE_ROWS, TILE_COLUMNS = 4, 3  # Twelve accumulators and four operands fill sixteen registers.
_STEPS = 512 // LANES  # Over which narrow buffers stay in the first-level cache.
WIDE_FROM = 16  # Rows and columns, from which transposing the right side pays.
_WIDE_STEPS = 256 // LANES  # A tile of the left side then takes 12 kB.


def take_scratch(take: Callable[..., Array], n_columns: int) -> tuple[Array, ...]:
    """For `add_wide_outer_products`. The rows are padded, or they would collide in the cache."""
    strips = take(-(-n_columns // LANES), _WIDE_STEPS, LANES, LANES)
    return strips, take(WIDEST, (_WIDE_STEPS + 1) * LANES)


@inline
def add_tile(
    left: Array, i: int, right: Array, j: int, n_steps: int, out: Array, row: int, column: int
) -> None:
    """Add to the tile of `out` at (row, column), from `left[:, i:]` and `right[:, j:]`."""
    n_rows, n_columns = min(TILE_ROWS, out.shape[0] - row), min(TILE_COLUMNS, out.shape[1] - column)
    # At the edges the last row or column is computed again and dropped.
    i1, i2, i3 = i + min(1, n_rows - 1), i + min(2, n_rows - 1), i + n_rows - 1
    j1, j2 = j + min(1, n_columns - 1), j + n_columns - 1
    a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = d0 = d1 = d2 = splat_register(0.0)
    for t in range(n_steps):
        for lane in range(0, LANES, REGISTER):
            y0 = load_register(right, t, j, lane)
            y1 = load_register(right, t, j1, lane)
            y2 = load_register(right, t, j2, lane)
            x = load_register(left, t, i, lane)
            a0, a1, a2 = a0 + x * y0, a1 + x * y1, a2 + x * y2
            x = load_register(left, t, i1, lane)
            b0, b1, b2 = b0 + x * y0, b1 + x * y1, b2 + x * y2
            x = load_register(left, t, i2, lane)
            c0, c1, c2 = c0 + x * y0, c1 + x * y1, c2 + x * y2
            x = load_register(left, t, i3, lane)
            d0, d1, d2 = d0 + x * y0, d1 + x * y1, d2 + x * y2
    sums = (
        (total(a0), total(a1), total(a2)),
        (total(b0), total(b1), total(b2)),
        (total(c0), total(c1), total(c2)),
        (total(d0), total(d1), total(d2)),
    )
    for r in range(TILE_ROWS):
        for c in range(TILE_COLUMNS):
            if r < n_rows and c < n_columns:
                store(out, load(out, row + r, column + c) + sums[r][c], row + r, column + c)


@kernel
def add_outer_products(left: Array, right: Array, begin: int, end: int, out: Array) -> None:
    """out[i, j] += Σ left[t, i, lane] right[t, j, lane], over the steps `begin` to `end`."""
    mode = flush_subnormals()
    for first in range(begin, end, _STEPS):
        rows, columns, n_steps = left[first:], right[first:], min(_STEPS, end - first)
        for i in range(0, out.shape[0], TILE_ROWS):
            for j in range(0, out.shape[1], TILE_COLUMNS):
                add_tile(rows, i, columns, j, n_steps, out, i, j)
    restore_mode(mode)


@traced
def _add_wide_tile(
    rows: Memory,
    strip: Memory,
    depth: Bits,
    out: Memory,
    row: Bits,
    column: Bits,
    is_new: Mask,
    width: Bits,
) -> None:
    strip = strip.reshaped([depth, LANES])

    def write_tile(width: int) -> None:
        def terms(r: Bits) -> list[Real]:
            columns = strip.read([r, 0], LANES)
            return [columns * rows.read([i, r], 1) for i in range(width)]

        for i, sums in enumerate(sum_over(depth, terms)):
            place = [row + i, column]
            out.write(place, out.read(place, LANES) + is_new.choose(sums, 0.0))

    for_width(width, WIDEST, write_tile)


@kernel
def add_wide_outer_products(
    left: Array, right: Array, begin: int, end: int, out: Array, strips: Array, rows: Array
) -> None:
    """The same for `WIDE_FROM` rows and columns or more, with vectors across the columns.

    The last strip of columns overlaps the one before, where it adds nothing.
    """
    mode = flush_subnormals()
    n_rows, n_columns = out.shape
    lane_numbers = count_from(0.0)
    for first in range(begin, end, _WIDE_STEPS):
        n_steps = min(_WIDE_STEPS, end - first)
        for t in range(n_steps):
            for strip in range(len(strips)):
                columns = shifted(indices(lane_numbers), min(strip * LANES, n_columns - LANES))
                take_rows(right[first + t], columns, strips[strip], t)
        row = 0
        while row < n_rows:
            width = tile_width(n_rows - row, WIDEST)
            for t in range(n_steps):
                for i in range(width):
                    short_loop()
                    store(rows, load(left, first + t, row + i), i, t * LANES)
            for strip in range(len(strips)):
                column = min(strip * LANES, n_columns - LANES)
                is_new = lane_numbers >= strip * LANES - column
                _add_wide_tile(
                    rows, strips[strip], n_steps * LANES, out, row, column, is_new, width
                )
            row += width
    restore_mode(mode)
