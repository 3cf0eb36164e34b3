"""Moving rows of data into lanes and back. Lane l owns the rows `cuts[l]` to `cuts[l + 1]`."""

from typing import Any

from fasthmm._simd.jit import by_type, inline, kernel
from fasthmm._simd.rows import (
    flat,
    inside_or,
    lane_origins,
    one_step,
    shifted,
    spread,
    take,
    take_down,
    take_rows,
)
from fasthmm._simd.vectors import LANES, load, store
from fasthmm._typing import Array

_TILE = 2048 // LANES  # Values a lane in one tile of a transposition: 16 kB in all.


@inline
def _sequence_at(bounds: Array, row: int) -> int:
    """The sequence that holds `row`: -1 before the data, and their count after it."""
    low, high = -1, len(bounds)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if bounds[middle] <= row else (low, middle)
    return low


@kernel
def cut_between_sequences(
    bounds: Array, wanted: Array, cuts: Array, steps: Array
) -> tuple[int, int]:
    """Move the `wanted` cuts to where sequences begin, and find each block's longest lane.

    Returns the rows of all blocks with their padding, and the steps of the longest.
    """
    n_sequences, n_blocks, equal = len(bounds) - 1, len(steps), True
    for sequence in range(n_sequences):
        equal &= bounds[sequence + 1] - bounds[sequence] == bounds[1]
    n_ranks = -(-n_sequences // LANES)
    cuts[0] = n_padded_rows = most_steps = 0
    for block in range(n_blocks):
        steps[block] = 0
        # Of equal sequences, all lanes of a block can take the same number. The first blocks
        # take the rest, since their thread starts first.
        each = (n_blocks - block) * n_ranks // n_blocks - (
            n_blocks - block - 1
        ) * n_ranks // n_blocks
        for lane in range(block * LANES, (block + 1) * LANES):
            if equal:
                cuts[lane + 1] = min(cuts[lane] + each * bounds[1], bounds[-1])
            else:
                cuts[lane + 1] = bounds[_sequence_at(bounds, wanted[lane + 1] - 1) + 1]
            steps[block] = max(steps[block], cuts[lane + 1] - cuts[lane])
        n_padded_rows, most_steps = (
            n_padded_rows + steps[block] * LANES,
            max(most_steps, steps[block]),
        )
    return n_padded_rows, most_steps


@inline
def mark_sequences(
    bounds: Array,
    weights: Array,
    cuts: Array,
    begin: int,
    end: int,
    restarts: Array,
    end_weights: Array,
    sequences: Array,
) -> None:
    """Say where sequences begin and end, in a window whose own steps are `begin` to `end`.

    `bounds` has the first row of each sequence and then T. `restarts[t]` receives a bit for each
    lane in which a sequence begins at step t, `end_weights[t]` the weight of the one that ends
    before it, and `sequences[:, lane]` the range of those that the lane has a part of.

    A row outside the data is a sequence of its own. It weighs nothing, like every sequence that
    begins after a lane's own rows. Empty `weights` stand for ones.
    """
    n_steps, n_sequences = len(restarts) - 1, len(bounds) - 1
    for t in range(n_steps + 1):
        restarts[t] = 0
    for lane in range(LANES):
        origin, end_row = cuts[lane] - begin, cuts[lane + 1]
        sequences[0, lane] = _sequence_at(bounds, cuts[lane])
        sequences[1, lane] = _sequence_at(bounds, end_row - 1) + 1 if end_row > cuts[lane] else 0
        sequence, t = _sequence_at(bounds, origin - 1), -1
        while t < n_steps:
            inside, first_step = 0 <= sequence < n_sequences, t
            t = bounds[sequence + 1] - origin if inside else t + 1
            weight = 0.0
            if inside and bounds[sequence] < end_row:
                weight = weights[sequence] if len(weights) else 1.0
            if first_step < end:
                end_weights[min(t, end), lane] = weight
            if t <= n_steps:
                restarts[t] |= 1 << lane
            if inside or origin + t == 0:
                sequence += 1


def _gather_runs(table: Array, origins: Any, lanes: Array) -> None:
    take_rows(flat(table), spread(origins, table.shape[1]), one_step(lanes), 0)


def _gather_columns(table: Array, origins: Any, lanes: Array) -> None:
    for first in range(0, len(lanes), _TILE // 8):
        for column in range(table.shape[1]):
            for t in range(first, min(first + _TILE // 8, len(lanes))):
                store(lanes, take(table, shifted(origins, t), column), t, column)


@by_type
def _gather_inside(table: Any, origins: Any, lanes: Any) -> Any:
    return _gather_runs if table.layout == "C" else _gather_columns


@kernel
def gather(table: Array, cuts: Array, shift: int, lanes: Array) -> None:
    """lanes[t, :, l] = table[cuts[l] + shift + t], or row 0 where that lies outside."""
    n_steps, origins = len(lanes), shifted(lane_origins(cuts), shift)
    begin = min(max(-origins[0], 0), n_steps)
    end = max(min(len(table) - origins[LANES - 1], n_steps), begin)
    _gather_inside(table, shifted(origins, begin), lanes[begin:end])
    for edge in range(n_steps - (end - begin)):
        t = edge if edge < begin else edge + (end - begin)
        take_rows(table, inside_or(shifted(origins, t), len(table), 0), lanes, t)


def _scatter_run(lanes: Array, begin: int, end: int, lane: int, table: Array, row: int) -> None:
    source, target, width = one_step(lanes), flat(table), table.shape[1]
    origin, whole = row * width, end * width - (end - begin) * width % LANES
    for i in range(begin * width, whole, LANES):
        store(target, take_down(source, i, lane), origin + i)
    for i in range(whole, end * width):
        store(target, load(source, 0, i, lane), origin + i)


def _scatter_values(lanes: Array, begin: int, end: int, lane: int, table: Array, row: int) -> None:
    for column in range(table.shape[1]):
        for t in range(begin, end):
            store(table, load(lanes, t, column, lane), row + t, column)


@by_type
def _scatter_lane(lanes: Any, begin: Any, end: Any, lane: Any, table: Any, row: Any) -> Any:
    return _scatter_run if table.layout == "C" else _scatter_values


@kernel
def scatter(lanes: Array, cuts: Array, table: Array) -> None:
    """table[cuts[l] + t] = lanes[t, :, l], for the rows that each lane owns."""
    tile = max(_TILE // lanes.shape[1], 1)
    for first in range(0, len(lanes), tile):
        for lane in range(LANES):
            end = min(first + tile, cuts[lane + 1] - cuts[lane])
            if end > first:
                _scatter_lane(lanes, first, end, lane, table, cuts[lane])
