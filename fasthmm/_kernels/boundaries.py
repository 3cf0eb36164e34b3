"""Checks that two chunks of a sequence agree at their boundary, which makes splitting it exact.

Forward vectors are compared by the spread of their log-ratios (Hilbert's projective metric) and
posteriors by their total difference. The recursions can enlarge neither distance, so the errors
at the boundaries add up and never grow.
"""

import math
import sys

from fasthmm._kernels.semirings import Semiring, get, to_log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import LANES, load, splat, store
from fasthmm._typing import Array

_ROUNDING = 4 * sys.float_info.epsilon  # Of a logarithm, relative to its size.


TOLERANCE = 1e-13
_FIRST, _LAST, _HEAD, _TAIL = range(4)


def records_shape(n_states: int) -> tuple[int, ...]:
    """For the vectors at a task's first boundary and its last so far, and those of one window."""
    return 4, 2, n_states, LANES


@inline
def _record(semiring: Semiring, alpha: Array, posterior: Array, slot: int, record: Array) -> None:
    """Write log α into `record[0, state, lane]`, and γ, if there is one, into `record[1]`."""
    for k in range(record.shape[1]):
        store(record, to_log(get(semiring, alpha, slot, k)), 0, k)
        store(record, load(posterior, slot - 1, k) if len(posterior) else splat(0.0), 1, k)


@inline
def _gap(left: Array, left_lane: int, right: Array, right_lane: int, n_boundaries: int) -> float:
    """The worst disagreement between two runs of `n_boundaries` lanes in two records."""
    worst = 0.0
    for boundary in range(n_boundaries):
        lowest, highest, difference = math.inf, -math.inf, 0.0
        for k in range(left.shape[1]):
            a, b = load(left, 0, k, left_lane + boundary), load(right, 0, k, right_lane + boundary)
            if (a == -math.inf) != (b == -math.inf):
                return math.inf
            if a > -math.inf:
                slack = _ROUNDING * abs(a)
                lowest, highest = min(lowest, a - b + slack), max(highest, a - b - slack)
            a, b = load(left, 1, k, left_lane + boundary), load(right, 1, k, right_lane + boundary)
            difference += abs(a - b)
        if math.isnan(difference):  # β has underflowed in the burn-in.
            return math.inf
        worst = max(worst, highest - lowest, difference)
    return worst


@kernel
def compare_lanes(
    semiring: Semiring,
    alpha: Array,
    posterior: Array,
    cuts: Array,
    begin: int,
    end: int,
    follows: bool,
    records: Array,
) -> tuple[float, float]:
    """The gap to the window before, if this one `follows` one, and the worst between its lanes.

    Only if both are within the tolerance does this window become the task's last.
    """
    head, tail = records[_HEAD if follows else _FIRST], records[_TAIL]
    _record(semiring, alpha, posterior, begin, head)
    _record(semiring, alpha, posterior, end, tail)
    before = _gap(records[_LAST], LANES - 1, head, 0, int(follows))
    within = _gap(tail, 0, head, 1, (cuts[LANES] - cuts[0] - 1) // (end - begin))
    for k in range(tail.shape[1] if max(before, within) <= TOLERANCE else 0):
        store(records[_LAST], load(tail, 0, k), 0, k)
        store(records[_LAST], load(tail, 1, k), 1, k)
    return before, within


@kernel
def compare_tasks(records: Array, gaps: Array) -> float:
    """Fill in the larger of the gaps at each task's two ends, and return the largest of all."""
    worst = gaps[0] = 0.0
    for task in range(1, len(records)):
        gaps[task] = _gap(records[task - 1, _LAST], LANES - 1, records[task, _FIRST], 0, 1)
        gaps[task - 1], worst = max(gaps[task - 1], gaps[task]), max(worst, gaps[task])
    return worst


@kernel
def compare_pairs(
    semiring: Semiring, n_steps: int, alpha: Array, posterior: Array, records: Array
) -> float:
    """The worst disagreement of an even lane with the next, after `n_steps`."""
    last, worst = records[_LAST], 0.0
    _record(semiring, alpha, posterior, n_steps, last)
    for lane in range(0, LANES, 2):
        worst = max(worst, _gap(last, lane, last, lane + 1, 1))
    return worst
