"""A step for Student's degrees of freedom and overall scale together, which never loses.

EM's own step for them crawls when tails are light. Here, with q a row's excess and
b = q / (1 + q), stretching dofs · scale by c adds log(1 - b + b / c) to log(1 + q). Its fourth
derivative in b is negative, so two-point Gaussian quadrature from three moments of b bounds its
sum from above for every c. That gives a close lower bound on the likelihood, which is maximised.
"""

import math

import numpy as np

from fasthmm._kernels.dirichlet import NO_WEIGHT
from fasthmm._simd.jit import inline, kernel
from fasthmm._typing import Array

# Weighted sums of 1, b, b², b³, log(1 + q), and of the `log_sizes` under which they were taken.
N_TAIL_SUMS = 6
FEWEST_DOFS, MOST_DOFS = 0.5, 1e4
_REACH = 4.0  # The factor by which the degrees of freedom may change in one step.
_LOG_TWO = math.log(2)  # The scale may halve or double.
_GOLDEN = (math.sqrt(5) - 1) / 2


def log_sizes(scales: Array, dofs: Array) -> Array:
    """The logarithm of the size of dofs · scale in each state."""
    return np.log(scales if scales.ndim == 2 else scales.diagonal(0, 1, 2)).mean(1) + np.log(dofs)


def best_tails(tails: Array, scales: Array, dofs: Array, fit_dofs: bool, resize: Array) -> Array:
    """Three rows: each state's new dofs, a factor for its scale, and the least gain from them."""
    best, nodes = np.empty((3, len(dofs))), np.empty((tails.shape[1], 2, 2))
    reach = _REACH if fit_dofs else 1.0
    _search(tails, log_sizes(scales, dofs), dofs, reach, resize * _LOG_TWO, nodes, best)
    return best


@inline
def _find_nodes(sums: Array, nodes: Array) -> None:
    """The places and weights of two points with the first three moments of b."""
    mean, square, cube = sums[1] / sums[0], sums[2] / sums[0], sums[3] / sums[0]
    variance, below, above, share = square - mean**2, 0.0, 0.0, 0.5
    if variance > 1e-10 * square + NO_WEIGHT:
        lean = (cube - 3 * mean * variance - mean**3) / (2 * variance)
        half_gap = math.sqrt(lean**2 + variance)
        below, above, share = lean - half_gap, lean + half_gap, 0.5 + lean / (2 * half_gap)
    nodes[0, 0], nodes[0, 1] = max(mean + below, 0.0), sums[0] * share
    nodes[1, 0], nodes[1, 1] = min(mean + above, 1.0), sums[0] * (1 - share)


@inline
def _log_gamma_ratio(x: float, step: float) -> float:
    """log Γ(x + step) - log Γ(x); by Stirling's series where the two would cancel."""
    if x < 1000:
        return math.lgamma(x + step) - math.lgamma(x)
    leading = (x + step - 0.5) * math.log1p(step / x) + step * (math.log(x) - 1)
    return leading - step / (12 * x) / (x + step)


@kernel
def _bound(
    tails: Array, nodes: Array, dofs: float, stretch: float, room: float
) -> tuple[float, float]:
    """The bound at the best log c within `room` of `stretch`, and how far from it that is."""
    move = 0.0
    for _ in range(4 if room else 0):  # Newton's method.
        slope, curvature, c = 0.0, NO_WEIGHT, math.exp(stretch + move)
        for size in range(1, len(tails)):
            for i in range(2 if tails[size, 0] > NO_WEIGHT else 0):
                b, weight = nodes[size, i, 0], nodes[size, i, 1]
                b /= b + c * (1 - b)
                slope += weight * ((dofs + size) * b - size)
                curvature += weight * (dofs + size) * b * (1 - b)
        move = min(max(move + slope / curvature, -room), room)
    value, shrink = 0.0, math.expm1(-stretch - move)
    for size in range(1, len(tails)):
        if tails[size, 0] > NO_WEIGHT:
            logs, power = tails[size, 4], (dofs + size) / 2
            for i in range(2):
                logs += nodes[size, i, 1] * math.log1p(shrink * nodes[size, i, 0])
            constant = _log_gamma_ratio(dofs / 2, size / 2) - size / 2 * (stretch + move)
            value += tails[size, 0] * constant - power * logs
    return value, move


@kernel
def _search(
    tails: Array, sizes: Array, dofs: Array, reach: float, rooms: Array, nodes: Array, best: Array
) -> None:
    for k in range(len(dofs)):
        own, old, count, size_then = tails[k], dofs[k], NO_WEIGHT, 0.0
        for size in range(1, len(own)):
            if own[size, 0] > NO_WEIGHT:
                _find_nodes(own[size], nodes[size])
                count, size_then = count + own[size, 0], size_then + own[size, 5]
        since = sizes[k] - size_then / count  # Zero, unless online learning kept older sums.
        low = math.log(max(1 / reach, min(FEWEST_DOFS / old, 1.0)))
        high = math.log(min(reach, max(MOST_DOFS / old, 1.0)))
        if reach > 1 and old > MOST_DOFS:  # Out there, no nearby value would gain anything.
            low = math.log(MOST_DOFS / reach / old)
        ends = (low, high)
        while high - low > 1e-5:  # Golden-section search for the log of the factor on the dofs.
            left, right = high - _GOLDEN * (high - low), low + _GOLDEN * (high - low)
            on_left = _bound(own, nodes, old * math.exp(left), since + left, rooms[k])[0]
            on_right = _bound(own, nodes, old * math.exp(right), since + right, rooms[k])[0]
            low, high = (low, right) if on_left > on_right else (left, high)
        change = low if low == ends[0] else high if high == ends[1] else (low + high) / 2
        value, move = _bound(own, nodes, old * math.exp(change), since + change, rooms[k])
        best[0, k], best[1, k] = old * math.exp(change), math.exp(move)
        best[2, k] = value - _bound(own, nodes, old, since, 0.0)[0]
