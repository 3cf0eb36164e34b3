"""The step for a t's tails, and the choice between it and EM's own."""

import math

import numpy as np

from fasthmm._kernels.dirichlet import NO_WEIGHT
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import (
    dot,
)
from fasthmm._typing import Array
from fasthmm.emissions._normal.matrices import whiten

_FEWEST_DOFS, _MOST_DOFS = 0.5, 1e4
_REACH = 4.0  # The factor by which the degrees of freedom may change in one step.
_LOG_TWO = math.log(2)  # The scale may halve or double.
_GOLDEN = (math.sqrt(5) - 1) / 2


def find_deviances(dispersions: Array, counts: Array, scatter: Array) -> Array:
    """Minus twice what EM's step for the locations and dispersions maximises, for each state."""
    factors = with_three_axes(dispersions)
    factors = whiten(factors) if factors.shape[2] > 1 else factors
    _fill_deviances(factors, counts, scatter, deviances := np.empty(len(counts)))
    return deviances


@kernel
def _fill_deviances(factors: Array, counts: Array, scatter: Array, deviances: Array) -> None:
    """N log det Σ + tr(Σ⁻¹ S), where `factors` are variances or else whiteners."""
    n_states, size, width = factors.shape
    for k in range(n_states):
        deviances[k] = 0.0
        for i in range(size):
            row = factors[k, i]
            if width == 1:
                deviances[k] += counts[k, i] * math.log(row[0]) + scatter[k, i, 0] / row[0]
                continue
            deviances[k] -= 2 * counts[k, i] * math.log(row[i])
            for j in range(i + 1):
                deviances[k] += row[j] * dot(scatter[k, j], 0, row, 0, i + 1)


@kernel
def take_better_step(
    before: Array,
    after: Array,
    tails: Array,
    may_stay: Array,
    old_locations: Array,
    old_dispersions: Array,
    locations: Array,
    dispersions: Array,
    dofs: Array,
) -> None:
    """The last three come in as EM's step, whose deviances are `before` and `after`."""
    for k in range(len(dofs)):
        if may_stay[k] and tails[2, k] > 0 and tails[2, k] > (before[k] - after[k]) / 2:
            dofs[k] = tails[0, k]
            for i in range(locations.shape[1]):
                locations[k, i] = old_locations[k, i]
            for i in range(dispersions.shape[1]):
                for j in range(dispersions.shape[2]):
                    dispersions[k, i, j] = tails[1, k] * old_dispersions[k, i, j]


def with_three_axes(dispersions: Array) -> Array:
    """Variances as `(K, D, 1)`, like a diagonal scatter."""
    return dispersions.reshape(*dispersions.shape[:2], -1)


def find_log_sizes(dispersions: Array, dofs: Array) -> Array:
    """The log of dofs · dispersion in each state, averaged over the columns."""
    _fill_log_sizes(with_three_axes(dispersions), dofs, sizes := np.empty(len(dofs)))
    return sizes


@kernel
def _fill_log_sizes(dispersions: Array, dofs: Array, sizes: Array) -> None:
    n_states, size, width = dispersions.shape
    for k in range(n_states):
        sizes[k] = math.log(dofs[k])
        for d in range(size):
            sizes[k] += math.log(dispersions[k, d, d if width > 1 else 0]) / size


def best_tails(
    tails: Array, dispersions: Array, dofs: Array, fit_dofs: bool, resize: Array
) -> Array:
    """Three rows: each state's new dofs, a factor for its dispersion, and the least they gain.

    EM's own step for the two crawls when tails are light. Here, with q a row's excess and
    b = q / (1 + q), stretching dofs · dispersion by c adds log(1 - b + b / c) to log(1 + q). Its
    fourth derivative in b is negative, so two-point Gaussian quadrature from three moments of b
    bounds its sum from above for every c. That gives a close lower bound on the likelihood, which
    is maximised. The factor is 1 in the states where `resize` is false.
    """
    best, nodes = np.empty((3, len(dofs))), np.empty((tails.shape[1], 2, 2))
    reach = _REACH if fit_dofs else 1.0
    _search(tails, find_log_sizes(dispersions, dofs), dofs, reach, resize, nodes, best)
    return best


@inline
def _find_nodes(sums: Array, nodes: Array) -> None:
    """The places and weights of two points with the first three moments of b."""
    mean, square, cube = sums[1] / sums[0], sums[2] / sums[0], sums[3] / sums[0]
    variance, below, above, share = square - mean**2, 0.0, 0.0, 0.5
    if variance > 1e-10 * square + NO_WEIGHT:
        skew = (cube - 3 * mean * variance - mean**3) / (2 * variance)
        half_gap = math.sqrt(skew**2 + variance)
        below, above, share = skew - half_gap, skew + half_gap, 0.5 + skew / (2 * half_gap)
    nodes[0, 0], nodes[0, 1] = max(mean + below, 0.0), sums[0] * share
    nodes[1, 0], nodes[1, 1] = min(mean + above, 1.0), sums[0] * (1 - share)


@inline
def log_gamma_ratio(x: float, step: float) -> float:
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
            constant = log_gamma_ratio(dofs / 2, size / 2) - size / 2 * (stretch + move)
            value += tails[size, 0] * constant - power * logs
    return value, move


@kernel
def _search(
    tails: Array, sizes: Array, dofs: Array, reach: float, resize: Array, nodes: Array, best: Array
) -> None:
    for k in range(len(dofs)):
        own, old, count, size_then = tails[k], dofs[k], NO_WEIGHT, 0.0
        for size in range(1, len(own)):
            if own[size, 0] > NO_WEIGHT:
                _find_nodes(own[size], nodes[size])
                count, size_then = count + own[size, 0], size_then + own[size, 5]
        since = sizes[k] - size_then / count  # Zero, unless online learning kept older sums.
        low = math.log(max(1 / reach, min(_FEWEST_DOFS / old, 1.0)))
        high = math.log(min(reach, max(_MOST_DOFS / old, 1.0)))
        if reach > 1 and old > _MOST_DOFS:  # Out there, no nearby value would gain anything.
            low = math.log(_MOST_DOFS / reach / old)
        ends, room = (low, high), _LOG_TWO if resize[k] else 0.0
        # Golden-section search for the log of the factor on the dofs.
        inner = low + _GOLDEN * (high - low)
        at_inner = _bound(own, nodes, old * math.exp(inner), since + inner, room)[0]
        while high - low > 1e-5:
            is_right = inner - low > high - inner
            probe = high - _GOLDEN * (high - low) if is_right else low + _GOLDEN * (high - low)
            at_probe = _bound(own, nodes, old * math.exp(probe), since + probe, room)[0]
            keeps_left = at_probe > at_inner if is_right else at_inner > at_probe
            left, right = (probe, inner) if is_right else (inner, probe)
            low, high = (low, right) if keeps_left else (left, high)
            if keeps_left == is_right:
                inner, at_inner = probe, at_probe
        change = low if low == ends[0] else high if high == ends[1] else (low + high) / 2
        value, move = _bound(own, nodes, old * math.exp(change), since + change, room)
        best[0, k], best[1, k] = old * math.exp(change), math.exp(move)
        best[2, k] = value - _bound(own, nodes, old, since, 0.0)[0]
