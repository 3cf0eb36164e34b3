"""Vectors whose lanes come from different rows of a table, and go back there.

`rows` is a tuple with one integer a lane. Neighbouring columns are moved in pairs, which halves
the loads and stores.
"""

from typing import Any, TypeVar

from numba import types

from fasthmm._simd.jit import inline
from fasthmm._simd.memory import Memory
from fasthmm._simd.symbolic import INT64, Bits, Real, Symbol
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import LANES, load, short_loop, store
from fasthmm._typing import Array

Vector = TypeVar("Vector", bound=Symbol)


@traced
def indices(whole_numbers: Real) -> list[Bits]:
    builder = whole_numbers.builder
    lanes = (whole_numbers.part(lane).value for lane in range(LANES))
    return [Bits(builder, builder.fptosi(lane, INT64)) for lane in lanes]


@traced
def lane_origins(cuts: Memory) -> list[Bits]:
    return [cuts.item([lane], types.int64) for lane in range(LANES)]


@traced
def shifted(rows: list[Bits], shift: Bits) -> list[Bits]:
    return [row + shift for row in rows]


@traced
def spread(rows: list[Bits], factor: Bits) -> list[Bits]:
    return [row * factor for row in rows]


@traced
def inside_or(rows: list[Bits], n_rows: Bits, otherwise: Bits) -> list[Bits]:
    """Each of `rows` that is from 0 to below `n_rows`, and `otherwise` for the rest."""
    builder = n_rows.builder
    inside = [builder.icmp_unsigned("<", row.value, n_rows.value) for row in rows]
    pairs = zip(inside, rows, strict=True)
    return [Bits(builder, builder.select(keep, row.value, otherwise.value)) for keep, row in pairs]


@traced
def take_integers(values: Memory, rows: list[Bits]) -> list[Bits]:
    """`values[rows]` as integers, with -1 for NaN."""
    if isinstance(values.type.dtype, types.Integer):
        return [values.item([row], types.int64) for row in rows]
    reals = (values.read([row], 1).at_least(-1.0).at_most(2.0**62) for row in rows)
    return [Bits(values.builder, values.builder.fptosi(real.value, INT64)) for real in reals]


def _place(table: Memory, row: Bits, column: Bits) -> list[Bits]:
    """In a flat array, a "row" is where a run begins."""
    return [row, column] if table.ndim == 2 else [row + column]


def _joined(vectors: list[Vector]) -> Vector:
    half = len(vectors) // 2
    return _joined(vectors[:half]).followed_by(_joined(vectors[half:])) if half else vectors[0]


def _crossed(one: Vector, other: Vector) -> list[Vector]:
    """Transpose each 2 × 2 block of the two vectors."""
    places = [(lane, lane + LANES) for lane in range(0, LANES, 2)]
    return [one.shuffled(other, (i + odd for pair in places for i in pair)) for odd in (0, 1)]


@traced
def take(table: Memory, rows: list[Bits], column: Bits) -> Real:
    """`table[rows, column]` as float64, from a table of any dtype and layout."""
    return Real.joined([table.read(_place(table, row, column), 1) for row in rows])


@traced
def take_pair(table: Memory, rows: list[Bits], column: Bits) -> list[Real]:
    """`take` of a column and the next."""
    pairs = [table.raw(_place(table, row, column), 2) for row in rows]
    return list(map(table.real, _crossed(_joined(pairs[::2]), _joined(pairs[1::2]))))


@inline
def take_rows(table: Array, rows: Any, out: Array, t: int) -> None:
    """`out[t, column, lane] = table[rows[lane], column]`."""
    n_columns = out.shape[1]
    for pair in range(n_columns // 2):
        short_loop()
        first, second = take_pair(table, rows, 2 * pair)
        store(out, first, t, 2 * pair)
        store(out, second, t, 2 * pair + 1)
    if n_columns % 2:
        store(out, take(table, rows, n_columns - 1), t, n_columns - 1)


@traced
def add_at(table: Memory, rows: list[Bits], column: Bits, values: Real) -> None:
    """`table[rows, column] += values`, also where rows repeat."""
    for lane, row in enumerate(rows):
        table.write(
            _place(table, row, column),
            table.read(_place(table, row, column), 1) + values.part(lane),
        )


@traced
def _add_pair_at(table: Memory, rows: list[Bits], column: Bits, first: Real, second: Real) -> None:
    crossed = _crossed(first, second)
    for lane, row in enumerate(rows):
        pair = crossed[lane % 2].part(lane - lane % 2, 2)
        table.write(_place(table, row, column), table.read(_place(table, row, column), 2) + pair)


@inline
def add_rows(table: Array, rows: Any, values: Array, t: int) -> None:
    """`table[rows[lane], column] += values[t, column, lane]`."""
    n_columns = values.shape[1]
    for pair in range(n_columns // 2):
        short_loop()
        _add_pair_at(
            table, rows, 2 * pair, load(values, t, 2 * pair), load(values, t, 2 * pair + 1)
        )
    if n_columns % 2:
        add_at(table, rows, n_columns - 1, load(values, t, n_columns - 1))


@traced
def take_down(lanes: Memory, first: Bits, lane: Bits) -> Real:
    """One lane of as many vectors as there are lanes, from `lanes[0, first]` on."""
    return Real.joined([lanes.read([0, first + i, lane], 1) for i in range(LANES)])


@traced
def flat(table: Memory) -> Memory:
    """A C-ordered table as one run of values."""
    return table.reshaped([table.extent(0) * table.extent(1)])


@traced
def one_step(buffer: Memory) -> Memory:
    """A buffer with all its steps joined into the columns of one."""
    return buffer.reshaped([1, buffer.extent(0) * buffer.extent(1), LANES])
