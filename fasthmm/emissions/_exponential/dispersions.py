"""The likeliest mean and dispersion of negative binomial counts, from their histogram."""

import math

from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.special import deviance, digamma_gap
from fasthmm._typing import Array
from fasthmm.emissions._exponential.histograms import find_points

_LARGEST = math.log(1e12)  # A state of zeros with a trace of other counts would go on for ever.


@inline
def _slope(log_dispersion: float, mean: float, points: Array, weights: Array) -> float:
    """The derivative of the log-likelihood by the log of the dispersion."""
    size = math.exp(-log_dispersion)
    gap, slope = digamma_gap(size), 0.0
    for i in range(len(points)):
        count = points[i]
        log_ratio = math.log((size + count) / (size + mean))
        divergence = deviance(1.0, (count - mean) / (size + mean), log_ratio)
        slope += weights[i] * (divergence + (digamma_gap(size + count) - gap))
    return slope * size


@inline
def _likeliest_dispersion(mean: float, points: Array, weights: Array) -> float:
    """For weights that sum to 1. There is one maximum, at 0 unless variance exceeds mean."""
    excess = 0.0
    for i in range(len(points)):
        excess += weights[i] * ((points[i] - mean) ** 2 - points[i])
    if excess <= 0 or mean == 0:
        return 0.0
    new = min(math.log(excess) - 2 * math.log(mean), _LARGEST)
    if math.exp(new) * max(mean, 1.0) < 1e-6:  # Here the moments agree, and have more digits.
        return math.exp(new)
    old, old_slope, stride = new, 0.0, 0.25
    for _ in range(100):  # Stride until the root is passed, then close in by false position.
        slope = _slope(new, mean, points, weights)
        if slope == 0 or (slope > 0 and new == _LARGEST):
            break
        if old_slope == 0 or (stride > 0 and (slope > 0) == (old_slope > 0)):
            old, old_slope = new, slope
            new, stride = min(new + math.copysign(stride, slope), _LARGEST), 2 * stride
            last, last_slope = old, slope
            continue
        stride = 0.0
        if (slope > 0) == (last_slope > 0):  # Anderson and Björck's way to free a stuck end.
            old_slope *= 1 - slope / last_slope if abs(slope) < abs(last_slope) else 0.5
        else:
            old, old_slope = last, last_slope
        last, last_slope = new, slope
        new -= slope * (new - old) / (slope - old_slope)
        if abs(new - last) < 1e-9:
            break
    return math.exp(new)


@kernel
def fit_column(
    moments: Array, d: int, fit_means: bool, scratch: Array, means: Array, dispersions: Array
) -> None:
    """Overwrite column d in the states that have weight. `scratch` is `(2, 2 · bins)`."""
    for k in range(len(means)):
        n_points = find_points(moments, k, d, scratch[0], scratch[1])
        points, weights = scratch[0, :n_points], scratch[1, :n_points]
        total = mean = 0.0
        for i in range(n_points):
            total += weights[i]
        for i in range(n_points):
            weights[i] /= total
            mean += weights[i] * points[i]
        if n_points:
            means[k, d] = mean if fit_means else means[k, d]
            dispersions[k, d] = _likeliest_dispersion(means[k, d], points, weights)
