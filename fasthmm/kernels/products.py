"""One move of the chain: a product of a state vector with the transition matrix.

Transitions reach the kernels in one of three forms.

- Small: a flat tuple of the matrix's numbers. Its length fixes the state count at compile time,
  so that the loops unroll and the state vectors stay in registers.
- Dense: `matrices[INTO, j, i]` and `matrices[OUT_OF, i, j]` hold the move from i to j. Rows
  are padded with the semiring's zero to a multiple of `LANES`.
- Edges: `(offsets, others, ids, weights)`, compressed rows of the possible moves. `weights` is
  indexed by `ids`: flat if constant, or `[step, edge, lane]` if it varies in time.
"""

import math
from functools import reduce
from itertools import product
from operator import add
from typing import Any

from numba import types

from fasthmm.kernels.jit import Array, by_type, kernel
from fasthmm.kernels.memory import Memory
from fasthmm.kernels.semirings import (
    Semiring,
    count_states,
    from_real,
    get,
    get_run,
    put,
    read_number,
    write_number,
    zero,
    zeros,
    zeros_like,
)
from fasthmm.kernels.symbolic import INT64, Bits, Mask, Real
from fasthmm.kernels.tiles import for_width, sum_over, tile_width
from fasthmm.kernels.tracing import traced
from fasthmm.kernels.vectors import LANES, load

Edges = tuple[Array, Array, Array, Array]
Small = tuple[float, ...]
Moves = Small | Array | Edges
INTO, OUT_OF = 0, 1


@kernel
def pack_dense(ring: Semiring, transmat: Array, matrices: Array) -> None:
    n_states, padded = matrices.shape[1:]
    for i in range(n_states):
        for j in range(n_states):
            put(matrices, from_real(ring, load(transmat, i, j)), OUT_OF, i, j)
        for j in range(n_states, padded):
            put(matrices, zero(ring), OUT_OF, i, j)
            put(matrices, zero(ring), INTO, i, j)
    for first in range(0, n_states, LANES):  # In strips, to write whole cache lines.
        for j in range(n_states):
            for i in range(first, min(first + LANES, n_states)):
                put(matrices, get(ring, matrices, OUT_OF, i, j), INTO, j, i)


@kernel
def pack_numbers(ring: Semiring, probabilities: Array, numbers: Array) -> None:
    for i in range(len(probabilities)):
        put(numbers, from_real(ring, load(probabilities, i)), i)


@traced
def edge_weight(ring: Any, weights: Memory, step: Bits, edge: Bits, lane: Bits | None) -> Any:
    """The weight of an edge in one lane, or in all if `lane` is None."""
    if weights.ndim == 1:
        return read_number(ring, weights, [edge], 1)
    if lane is None:
        return read_number(ring, weights, [step, edge], LANES)
    return read_number(ring, weights, [step, edge, lane], 1)


def is_small(moves_type: Any) -> bool:
    return isinstance(moves_type, types.UniTuple)


def small_matrix(ring: Any, moves: list[Real]) -> list[list[Any]]:
    step = len(ring.parts)
    numbers = [ring.from_parts(*moves[i : i + step]) for i in range(0, len(moves), step)]
    n_states = math.isqrt(len(numbers))
    return [numbers[i : i + n_states] for i in range(0, len(numbers), n_states)]


def _is_unrolled(moves: Any) -> bool:
    return isinstance(moves, list) and isinstance(moves[0], Real)


@traced
def in_registers(ring: Any, moves: Any) -> Mask:
    return Mask(ring.builder, Mask.element(_is_unrolled(moves)))


@traced
def state_vector(ring: Any, moves: Any, scratch: Memory) -> Memory:
    """Room for one number a state: `scratch`, or registers if the chain is small."""
    if not _is_unrolled(moves):
        return scratch
    n_numbers = len(small_matrix(ring, moves)) * len(ring.parts)
    return scratch.on_stack([n_numbers, LANES][: scratch.ndim])


@traced
def _unrolled(ring: Any, moves: list[Real], into: Mask, source: Memory, out: Memory) -> None:
    matrix, width = small_matrix(ring, moves), LANES if source.ndim == 2 else 1
    states = range(len(matrix))

    def weight(i: int, j: int) -> Any:
        pairs = zip(matrix[i][j].parts, matrix[j][i].parts, strict=True)
        return ring.from_parts(*(into.choose(*pair) for pair in pairs))

    masses = [read_number(ring, source, [i], width) for i in states]
    for j in states:
        write_number(out, reduce(add, (masses[i] * weight(i, j) for i in states)), j)


def _small(
    ring: Semiring,
    moves: Small,
    direction: int,
    step: int,
    lane: Any,
    source: Array,
    out: Array,
    soon: Any,
) -> None:
    _unrolled(ring, moves, direction == INTO, source, out)


_widest_tile = traced(lambda ring: Bits(ring.builder, INT64(ring.WIDEST_TILE)))


@traced
def _move_tile(
    ring: Any,
    moves: Memory,
    direction: Bits,
    source: Memory,
    out: Memory,
    first: Bits,
    width: Bits,
    soon: list[Memory],
) -> None:
    unit = Real.of(first.builder, source.extent(0)).at_most(1.0)  # LLVM must not know it.

    def write_tile(width: int) -> None:
        def terms(i: Bits) -> list[Any]:
            mass = read_number(ring, source, [i], LANES)
            weights = (read_number(ring, moves, [direction, first + j, i], 1) for j in range(width))
            return [mass.times_in_tile(weight, unit) for weight in weights]

        for rows, j in product(soon, range(width)):
            rows.prefetch([first + j, 0], LANES)
        for j, arriving in enumerate(sum_over(source.extent(0), terms)):
            write_number(out, arriving, first + j)

    for_width(width, ring.WIDEST_TILE, write_tile)


def _dense_across_lanes(
    ring: Semiring,
    moves: Array,
    direction: int,
    step: int,
    lane: None,
    source: Array,
    out: Array,
    soon: Any,
) -> None:
    first = 0
    while first < len(source):
        width = tile_width(len(source) - first, _widest_tile(ring))
        _move_tile(ring, moves, direction, source, out, first, width, soon)
        first += width


def _dense_across_states(
    ring: Semiring,
    moves: Array,
    direction: int,
    step: int,
    lane: int,
    source: Array,
    out: Array,
    soon: Any,
) -> None:
    n_states, padded = moves.shape[1:]
    opposite = 1 - direction
    whole = padded - padded % (4 * LANES)
    for j in range(0, whole, 4 * LANES):
        a = b = c = d = zeros(ring)
        for i in range(n_states):
            mass = get(ring, source, i)
            a += mass * get_run(ring, moves, opposite, i, j)
            b += mass * get_run(ring, moves, opposite, i, j + LANES)
            c += mass * get_run(ring, moves, opposite, i, j + 2 * LANES)
            d += mass * get_run(ring, moves, opposite, i, j + 3 * LANES)
        put(out, a, j)
        put(out, b, j + LANES)
        put(out, c, j + 2 * LANES)
        put(out, d, j + 3 * LANES)
    for j in range(whole, padded, LANES):
        a = get(ring, source, 0) * get_run(ring, moves, opposite, 0, j)
        for i in range(1, n_states):
            a += get(ring, source, i) * get_run(ring, moves, opposite, i, j)
        put(out, a, j)


def _along_edges(
    ring: Semiring,
    moves: Edges,
    direction: int,
    step: int,
    lane: Any,
    source: Array,
    out: Array,
    soon: Any,
) -> None:
    offsets, others, ids, weights = moves
    for j in range(count_states(ring, source)):
        begin, end = offsets[direction, j], offsets[direction, j + 1]
        arriving = zeros_like(get(ring, source, j))
        for edge in range(begin, end):
            weight = edge_weight(ring, weights, step, ids[direction, edge], lane)
            term = get(ring, source, others[direction, edge]) * weight
            arriving = term if edge == begin else arriving + term
        put(out, arriving, j)


@by_type
def move(
    ring: Any, moves: Any, direction: Any, step: Any, lane: Any, source: Any, out: Any, soon: Any
) -> Any:
    """`out = source @ A` for `INTO`, `out = A @ source` for `OUT_OF`.

    With `lane=None` both are `[state, lane]`. Otherwise they are flat, and `out` is padded.
    `soon` has `[state, lane]` arrays that a long product is to bring into the cache meanwhile.
    """
    if is_small(moves):
        return _small
    if not isinstance(moves, types.Array):
        return _along_edges
    return _dense_across_lanes if source.ndim == 2 else _dense_across_states
