"""Checks that two lanes agree where they meet, which makes a split sequence exact.

Forward vectors are compared by the spread of their log-ratios (Hilbert's projective metric) and
posteriors by their total difference. The recursions can enlarge neither distance, so the errors
of the seams add up and never grow.
"""

import math
import sys

from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.semirings import Semiring, get, to_log
from fasthmm.kernels.vectors import load, splat, store

_ROUNDING = 4 * sys.float_info.epsilon  # Of a logarithm, relative to its size.


@kernel
def record_edge(ring: Semiring, alpha: Array, posterior: Array, slot: int, record: Array) -> None:
    """Write log α into `record[0, state, lane]`, and γ, if there is one, into `record[1]`."""
    for k in range(record.shape[1]):
        store(record, to_log(get(ring, alpha, slot, k)), 0, k)
        store(record, load(posterior, slot - 1, k) if len(posterior) else splat(0.0), 1, k)


@kernel
def seam_gap(left: Array, left_lane: int, right: Array, right_lane: int, n_seams: int) -> float:
    """The worst disagreement between two runs of `n_seams` lanes in two records."""
    worst = 0.0
    for seam in range(n_seams):
        lowest, highest, difference = math.inf, -math.inf, 0.0
        for k in range(left.shape[1]):
            a, b = load(left, 0, k, left_lane + seam), load(right, 0, k, right_lane + seam)
            if (a == -math.inf) != (b == -math.inf):
                return math.inf
            if a > -math.inf:
                slack = _ROUNDING * abs(a)
                lowest, highest = min(lowest, a - b + slack), max(highest, a - b - slack)
            a, b = load(left, 1, k, left_lane + seam), load(right, 1, k, right_lane + seam)
            difference += abs(a - b)
        worst = max(worst, highest - lowest, difference)
    return worst
