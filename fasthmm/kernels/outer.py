"""Sums of outer products over steps and lanes: Σξ, and the statistics of many families."""

from fasthmm.kernels.jit import Array, inline, kernel
from fasthmm.kernels.vectors import (
    LANES,
    REGISTER,
    flush_subnormals,
    load,
    load_register,
    restore_mode,
    splat_register,
    store,
    total,
)

TILE_ROWS, TILE_COLUMNS = 4, 3  # Twelve accumulators and four operands fill sixteen registers.
_STEPS = 384 // LANES  # A strip of four rows then takes 12 kB of the first-level cache.
_PACK_FROM = 16  # Wider buffers are copied into strips: their strides collide in the cache.


def outer_scratch_shape(n_columns: int) -> tuple[int, ...]:
    return (2 + n_columns // TILE_COLUMNS, _STEPS, TILE_ROWS, LANES)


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
def add_outer_products(left: Array, right: Array, scratch: Array, out: Array) -> None:
    """out[i, j] += Σ left[t, i, lane] right[t, j, lane], over all steps and lanes."""
    mode = flush_subnormals()
    n_rows, n_columns = out.shape
    packed = min(n_rows, n_columns) >= _PACK_FROM
    for begin in range(0, len(left), _STEPS):
        n_steps = min(_STEPS, len(left) - begin)
        for t in range(n_steps if packed else 0):
            for j in range(n_columns):
                store(
                    scratch, load(right, begin + t, j), 1 + j // TILE_COLUMNS, t, j % TILE_COLUMNS
                )
        for i in range(0, n_rows, TILE_ROWS):
            for t in range(n_steps if packed else 0):
                for r in range(min(TILE_ROWS, n_rows - i)):
                    store(scratch, load(left, begin + t, i + r), 0, t, r)
            rows, first_row = (scratch[0], 0) if packed else (left[begin:], i)
            for j in range(0, n_columns, TILE_COLUMNS):
                columns, first = (
                    (scratch[1 + j // TILE_COLUMNS], 0) if packed else (right[begin:], j)
                )
                add_tile(rows, first_row, columns, first, n_steps, out, i, j)
    restore_mode(mode)
