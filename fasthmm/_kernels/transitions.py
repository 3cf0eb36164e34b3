"""The product of a state vector with the transition matrix A, from either side.

Transitions reach the kernels in one of four forms.

- Small: a flat tuple of the matrix's numbers. Its length fixes the state count at compile time,
  so that the loops unroll and the state vectors stay in registers.
- Small and varying: `(states, weights)`, with a tuple that has an entry for each state, to the same
  end, and `weights[step, i K + j, lane]`. Only the forward and backward recursions take it.
- Dense: `matrices[INTO, j, i]` and `matrices[OUT_OF, i, j]` hold A(i, j). Rows are padded with
  the semiring's zero to a multiple of `LANES`.
- Edges: `(offsets, others, ids, weights)`, compressed rows of the possible transitions. The edges
  into or out of state j are `offsets[direction, j]` up to `offsets[direction, j + 1]`, and
  `others[direction, edge]` is the state at the other end. `weights` is indexed by
  `ids[direction, edge]`. It is flat if constant, or `[step, id, lane]` if it varies in time.
"""

import math
from itertools import product
from operator import mul
from typing import Any

from numba import types

from fasthmm._kernels.semirings import (
    Semiring,
    StateVector,
    count_states,
    from_real,
    get,
    get_run,
    put,
    read_number,
    write_number,
    zero,
    zeros,
)
from fasthmm._simd.jit import by_type, kernel
from fasthmm._simd.memory import Memory
from fasthmm._simd.symbolic import INT64, Bits, Mask, Real, Variable, loop
from fasthmm._simd.tiles import for_width, sum_over, tile_width
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import LANES, choose, load
from fasthmm._typing import Array

Edges = tuple[Array, Array, Array, Array]
Small = tuple[float, ...]
Transitions = Small | tuple[tuple[int, ...], Array] | Array | Edges
INTO, OUT_OF = 0, 1


@kernel
def pack_dense(semiring: Semiring, transmat: Array, matrices: Array) -> None:
    """Fill `matrices` with the dense form of `transmat`."""
    n_states, padded = matrices.shape[1:]
    for i in range(n_states):
        for j in range(n_states):
            put(matrices, from_real(semiring, load(transmat, i, j)), OUT_OF, i, j)
        for j in range(n_states, padded):
            put(matrices, zero(semiring), OUT_OF, i, j)
            put(matrices, zero(semiring), INTO, i, j)
    for first in range(0, n_states, LANES):  # In strips, to write whole cache lines.
        for j in range(n_states):
            for i in range(first, min(first + LANES, n_states)):
                put(matrices, get(semiring, matrices, OUT_OF, i, j), INTO, j, i)


@kernel
def pack_numbers(semiring: Semiring, probabilities: Array, numbers: Array) -> None:
    """Convert a flat array of probabilities into the semiring's `numbers`."""
    for i in range(len(probabilities)):
        put(numbers, from_real(semiring, load(probabilities, i)), i)


def _edge_weight(semiring: Any, weights: Memory, step: Bits, edge: Bits, lane: Bits | None) -> Any:
    """The weight of an edge in one lane, or in all if `lane` is None."""
    if weights.ndim == 1:
        return read_number(semiring, weights, [edge], 1)
    if weights.ndim == 2:
        return semiring.from_real(weights.read([step, edge], 1))
    return StateVector(semiring, weights, step, lane)[edge]


edge_weight = traced(_edge_weight)


@traced
def incoming_edges(offsets: Memory, sources: Memory, probabilities: Memory) -> list[Any]:
    """Edges of the direction `INTO` alone, with `probabilities[step, edge]` for any semiring."""
    rows = (flat.reshaped([1, flat.extent(0)]) for flat in (offsets, sources))
    return [*rows, None, probabilities]


@traced
def sum_over_edges(
    semiring: Any,
    edges: list[Any],
    direction: Bits,
    step: Bits,
    lane: Bits | None,
    source: Memory,
    j: Bits,
) -> Any:
    """Entry j of the product that `multiply` computes."""
    offsets, others, ids, weights = edges
    vector, builder = StateVector(semiring, source), j.builder

    def term(edge: Bits) -> Any:
        place = edge if ids is None else ids.item([direction, edge], types.int64)
        weight = _edge_weight(semiring, weights, step, place, lane)
        return vector[others.item([direction, edge], types.int64)] * weight

    begin, end = (offsets.item([direction, j + i], types.int64) for i in range(2))
    total = Variable(semiring.constant(builder, semiring.ZERO, vector.width))
    with builder.if_then(builder.icmp_signed("<", begin.value, end.value)):
        total.value = term(begin)
        for edge in loop(begin + 1, end):
            total.value += term(edge)
    return total.value


def is_small(moves_type: Any) -> bool:
    return isinstance(moves_type, types.UniTuple)


def small_matrix(semiring: Any, transitions: list[Real]) -> list[list[Any]]:
    step = len(semiring.parts)
    numbers = [
        semiring.from_parts(*transitions[i : i + step]) for i in range(0, len(transitions), step)
    ]
    n_states = math.isqrt(len(numbers))
    return [numbers[i : i + n_states] for i in range(0, len(numbers), n_states)]


def _is_unrolled(transitions: Any) -> bool:
    return isinstance(transitions, list) and isinstance(transitions[0], Real | list)


def _matrix_at(semiring: Any, transitions: list[Any], step: Bits, lane: Bits | None) -> Any:
    """The matrix of either small form."""
    if isinstance(transitions[0], Real):
        return small_matrix(semiring, transitions)
    states, weights = range(len(transitions[0])), StateVector(semiring, transitions[1], step, lane)
    return [[weights[i * len(states) + j] for j in states] for i in states]


@traced
def in_registers(semiring: Any, transitions: Any) -> Mask:
    return Mask(semiring.builder, Mask.element(_is_unrolled(transitions)))


@traced
def state_vector(semiring: Any, transitions: Any, scratch: Memory) -> Memory:
    """Room for one number a state: `scratch`, or registers if the chain is small."""
    if not _is_unrolled(transitions):
        return scratch
    is_constant = isinstance(transitions[0], Real)
    states = small_matrix(semiring, transitions) if is_constant else transitions[0]
    n_numbers = len(states) * len(semiring.parts)
    return scratch.on_stack([n_numbers, LANES][: scratch.ndim])


@traced
def _unrolled(
    semiring: Any,
    transitions: list[Any],
    into: Mask,
    step: Bits,
    lane: Bits | None,
    source: Memory,
    out: Memory,
) -> None:
    matrix, width = _matrix_at(semiring, transitions, step, lane), LANES if source.ndim == 2 else 1
    states = range(len(matrix))

    entries = [read_number(semiring, source, [i], width) for i in states]

    def term(i: int, j: int) -> tuple[Any, Any]:
        # Each product but the first is fused with its sum, so the order decides the last bit.
        back = 1 - i if i < 2 <= len(matrix) else i
        weight = choose(into, matrix[i][j], matrix[j][back])
        return choose(into, entries[i], entries[back]), weight

    for j in states:
        total = mul(*term(0, j))
        for i in states[1:]:
            total = total.plus_product(*term(i, j))
        write_number(out, total, j)


def _small(
    semiring: Semiring,
    transitions: Small,
    direction: int,
    step: int,
    lane: Any,
    source: Array,
    out: Array,
    upcoming: Any,
) -> None:
    _unrolled(semiring, transitions, direction == INTO, step, lane, source, out)


_widest_tile = traced(lambda semiring: Bits(semiring.builder, INT64(semiring.WIDEST_TILE)))


@traced
def _multiply_tile(
    semiring: Any,
    transitions: Memory,
    direction: Bits,
    source: Memory,
    out: Memory,
    first: Bits,
    width: Bits,
    upcoming: list[Memory],
) -> None:
    unit = Real.of(first.builder, source.extent(0)).at_most(1.0)  # LLVM must not know it.

    def write_tile(width: int) -> None:
        def terms(i: Bits) -> list[Any]:
            entry = read_number(semiring, source, [i], LANES)
            weights = (
                read_number(semiring, transitions, [direction, first + j, i], 1)
                for j in range(width)
            )
            return [entry.times_in_tile(weight, unit) for weight in weights]

        for rows, j in product(upcoming, range(width)):
            rows.prefetch([first + j, 0], LANES)
        for j, arriving in enumerate(sum_over(source.extent(0), terms)):
            write_number(out, arriving, first + j)

    for_width(width, semiring.WIDEST_TILE, write_tile)


def _dense_across_lanes(
    semiring: Semiring,
    transitions: Array,
    direction: int,
    step: int,
    lane: None,
    source: Array,
    out: Array,
    upcoming: Any,
) -> None:
    first = 0
    while first < len(source):
        width = tile_width(len(source) - first, _widest_tile(semiring))
        _multiply_tile(semiring, transitions, direction, source, out, first, width, upcoming)
        first += width


def _dense_across_states(
    semiring: Semiring,
    transitions: Array,
    direction: int,
    step: int,
    lane: int,
    source: Array,
    out: Array,
    upcoming: Any,
) -> None:
    n_states, padded = transitions.shape[1:]
    opposite = 1 - direction
    whole = padded - padded % (4 * LANES)
    for j in range(0, whole, 4 * LANES):
        a = b = c = d = zeros(semiring)
        for i in range(n_states):
            entry = get(semiring, source, i)
            a += entry * get_run(semiring, transitions, opposite, i, j)
            b += entry * get_run(semiring, transitions, opposite, i, j + LANES)
            c += entry * get_run(semiring, transitions, opposite, i, j + 2 * LANES)
            d += entry * get_run(semiring, transitions, opposite, i, j + 3 * LANES)
        put(out, a, j)
        put(out, b, j + LANES)
        put(out, c, j + 2 * LANES)
        put(out, d, j + 3 * LANES)
    for j in range(whole, padded, LANES):
        a = get(semiring, source, 0) * get_run(semiring, transitions, opposite, 0, j)
        for i in range(1, n_states):
            a += get(semiring, source, i) * get_run(semiring, transitions, opposite, i, j)
        put(out, a, j)


def _along_edges(
    semiring: Semiring,
    transitions: Edges,
    direction: int,
    step: int,
    lane: Any,
    source: Array,
    out: Array,
    upcoming: Any,
) -> None:
    for j in range(count_states(semiring, source)):
        put(out, sum_over_edges(semiring, transitions, direction, step, lane, source, j), j)


@by_type
def multiply(
    semiring: Any,
    transitions: Any,
    direction: Any,
    step: Any,
    lane: Any,
    source: Any,
    out: Any,
    upcoming: Any,
) -> Any:
    """`out = source @ A` if `direction` is `INTO`, and `out = A @ source` if it is `OUT_OF`.

    A is the matrix into `step`. With `lane=None` both vectors are `[state, lane]`. Otherwise they
    are flat, and `out` is padded like a dense matrix's rows. `upcoming` has `[state, lane]`
    arrays that a long product is to bring into the cache meanwhile.
    """
    if is_small(transitions) or (isinstance(transitions, types.Tuple) and len(transitions) == 2):
        return _small
    if not isinstance(transitions, types.Array):
        return _along_edges
    return _dense_across_lanes if source.ndim == 2 else _dense_across_states
