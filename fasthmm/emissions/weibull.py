"""Positive times to an event, or sizes such as wind speeds and step lengths.

No fixed sums give Σ γ (x / λ)ᵏ at every shape k. With u = k₀ log(x / λ₀) at the E-step's
parameters, it is a multiple of Σ γ exp(r u), where r = k / k₀. So the E-step sums γ uʲ exp(u),
which give the Taylor series of that about r = 1, and the M-step stays where the series holds.
"""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._simd.elementary import exp, log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import LANES, load, maximum, minimum, splat, store, total, where
from fasthmm._typing import Array, ArrayLike, Values
from fasthmm.emissions._by_column import LEAST_WEIGHT
from fasthmm.emissions._normal.rows import take_logs
from fasthmm.emissions._univariate import Univariate

_PARAMETERS = Parameter("shapes", "e", "positive"), Parameter("scales", "e", "positive")
_DEGREE = 10
# The statistics: the sums under γ of 1, k₀, log λ₀, u, u², and uʲ exp(u) for j up to _DEGREE.
_WEIGHT, _SHAPE, _LOG_SCALE, _MEAN, _SQUARE, _SERIES = range(6)
_N_SUMS = _SERIES + _DEGREE + 1
_LARGEST_POWER = 600.0  # Of e, so that sums of the series' terms stay finite.
_LOG_SD = math.pi / math.sqrt(6)  # The standard deviation of u. Its mean is minus Euler's constant.


@dataclass(eq=False)
class Weibull(Univariate):
    """Positive times to an event, or sizes such as wind speeds and step lengths.

    The density is (k / λ) (x / λ)ᵏ⁻¹ exp(-(x / λ)ᵏ), that of SciPy's `weibull_min(k, scale=λ)`. The
    columns are independent given the state. A fit keeps the spread of a state above about 1% of the
    finest spacing in the data.

    Parameters
    ----------
    shapes : array-like of shape (K, D) or (K,), optional
        k. The hazard falls with x if k is below 1, and rises if it is above.
    scales : array-like of shape (K, D) or (K,), optional
        λ, below which 63% of the values lie.

    Examples
    --------
    >>> from fasthmm.emissions import Weibull
    >>> Weibull(shapes=[1, 2], scales=[3, 10]).checked(2).mean().round(2).T
    array([[3.  , 8.86]])
    """

    shapes: Values = None
    scales: Values = None

    support = "positive numbers"
    log_scale = True
    is_recordable = True

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS

    def in_support(self, x: Array) -> Array:
        return x > 0

    def initial(self, values: Array) -> Mapping[str, ArrayLike]:
        logs = np.log(values)
        shape = _LOG_SD / max(logs.std(), 1e-13)
        # The likeliest scale for that shape, under which no outlier has a vanishing density.
        powers = np.exp(shape * (logs - logs.max()))
        return {"shapes": shape, "scales": np.exp(logs.max() + np.log(powers.mean()) / shape)}

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        family = super().initialize(n_states, data, rng)
        return family.replace(shapes=np.minimum(family.shapes, np.sqrt(self._cap)))

    def precisions(self) -> Array:
        return np.minimum(self.shapes, 1e150) ** 2

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return _WeibullLikelihoods(self, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        new = {"shapes": recordable.copy(self.shapes), "scales": recordable.copy(self.scales)}
        fits = "shapes" in free, "scales" in free
        _maximize(_averages(sums), self._cap, *fits, new["shapes"], new["scales"])
        return self.replace(**{name: value for name, value in new.items() if name in free})

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        out = np.zeros((3, *self.shapes.shape))
        _q_terms(_averages(sums), self.shapes, self.scales, out)
        return float(out[0].sum()), {"shapes": out[1], "scales": out[2]}

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        with np.errstate(over="ignore"):  # A small shape spans more than float64 does.
            draws = self.scales[states] * rng.weibull(self.shapes[states])
        return draws.clip(5e-324, np.finfo(np.float64).max)

    def mean(self) -> Array:
        from scipy.special import gamma

        return self.scales * gamma(1 + 1 / self.shapes)

    def cdf(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            return -np.expm1(-((np.maximum(values[:, None], 0) / self.scales) ** self.shapes))


class _WeibullLikelihoods(Likelihoods):
    def __init__(self, family: Weibull, data: Dataset) -> None:
        self.values, self.shapes, self.scales = data.values, family.shapes, family.scales
        self.width, self.n_statistics = data.n_columns, _N_SUMS * self.shapes.size
        self.cost = 2.0 * data.n_columns + 2.0 * self.shapes.size

    def read(self, window: Window) -> Array:
        take_logs(logs := window.gather(self.values))
        return logs

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        for begin, end in window.slices(self.cost, 0, len(out)):
            _log_densities(observed[begin:end], self.shapes, self.scales, out[begin:end])

    def new_statistics(self) -> Statistics:
        return {"series": recordable.zeros((*self.shapes.shape, _N_SUMS))}

    def accumulate(self, window: Window, observed: Array, weights: Array, sums: Statistics) -> None:
        lanes, given = window.take(_N_SUMS, LANES), (self.shapes, self.scales)
        for begin, end in window.slices(self.cost, window.begin, window.end):
            _add_sums(observed[begin:end], weights[begin:end], *given, lanes, sums["series"])


@kernel
def _log_densities(logs: Array, shapes: Array, scales: Array, out: Array) -> None:
    """(x / λ)ᵏ stops short of overflow, so that a fit can start from a state that is far off."""
    for k in range(len(shapes)):
        for d in range(shapes.shape[1]):
            shape, log_shape, log_scale = shapes[k, d], log(shapes[k, d]), log(scales[k, d])
            for t in range(len(out)):
                log_value = load(logs, t, d)
                u = minimum((log_value - log_scale) * shape, _LARGEST_POWER)
                density = where(log_value == log_value, u - exp(u) + log_shape - log_value, 0.0)
                store(out, density + (load(out, t, k) if d else splat(0.0)), t, k)


@kernel
def _add_sums(
    logs: Array, gamma: Array, shapes: Array, scales: Array, lanes: Array, sums: Array
) -> None:
    for k in range(len(shapes)):
        for d in range(shapes.shape[1]):
            shape, log_scale = shapes[k, d], log(scales[k, d])
            for i in range(_N_SUMS):
                store(lanes, splat(0.0), i)
            weights = means = squares = splat(0.0)
            for t in range(len(logs)):
                log_value = load(logs, t, d)
                weight = where(log_value == log_value, load(gamma, t, k), 0.0)
                u = where(weight > 0.0, (log_value - log_scale) * shape, 0.0)
                weights += weight
                means += weight * u
                squares += weight * u * u
                u = maximum(minimum(u, _LARGEST_POWER), -_LARGEST_POWER)
                term = weight * exp(u)
                for i in range(_SERIES, _N_SUMS):
                    store(lanes, load(lanes, i) + term, i)
                    term *= u
            sums[k, d, _WEIGHT] += total(weights)
            sums[k, d, _SHAPE] += total(weights) * shape
            sums[k, d, _LOG_SCALE] += total(weights) * log_scale
            sums[k, d, _MEAN] += total(means)
            sums[k, d, _SQUARE] += total(squares)
            for i in range(_SERIES, _N_SUMS):
                sums[k, d, i] += total(load(lanes, i))


def _averages(sums: Statistics) -> Array:
    """The statistics over their weight, which stays as it is.

    The series becomes log ⟨exp u⟩, and then the mean and central moments of u under γ exp(u).
    """
    _average(averages := recordable.copy(sums["series"]))
    return averages


@kernel
def _average(sums: Array) -> None:
    for k in range(len(sums)):
        for d in range(sums.shape[1]):
            own = sums[k, d]
            if own[_WEIGHT] > LEAST_WEIGHT:
                powers = maximum(own[_SERIES], 1e-300)
                for i in range(_SHAPE, _N_SUMS):
                    own[i] /= own[_WEIGHT] if i < _SERIES else powers
                centre = own[_SERIES + 1]
                for j in range(_DEGREE):  # The binomial theorem, by Pascal's triangle.
                    for i in range(_N_SUMS - 1, _SERIES + j, -1):
                        own[i] -= centre * own[i - 1]
                own[_SERIES] = math.log(powers) - math.log(own[_WEIGHT])
                own[_SERIES + 1] = centre


@inline
def _log_mean_power(averages: Array, r: float) -> tuple[float, float]:
    """log ⟨exp(r u)⟩ and its derivative by r."""
    value, slope, factor = 1.0, 0.0, r - 1
    for j in range(2, _DEGREE + 1):
        slope += factor * averages[_SERIES + j]
        factor *= (r - 1) / j
        value += factor * averages[_SERIES + j]
    centre = averages[_SERIES + 1]
    return averages[_SERIES] + (r - 1) * centre + math.log(value), centre + slope / value


@kernel
def _maximize(
    averages: Array, cap: Array, fits_shapes: bool, fits_scales: bool, shapes: Array, scales: Array
) -> None:
    """Overwrite `shapes` and `scales` with the likeliest within the series' reach."""
    for k in range(len(shapes)):
        for d in range(shapes.shape[1]):
            own = averages[k, d]
            if own[_WEIGHT] <= LEAST_WEIGHT:
                continue
            old, mean, largest = own[_SHAPE], own[_MEAN], math.sqrt(cap[d]) / own[_SHAPE]
            r, offset = shapes[k, d] / old, old * (math.log(scales[k, d]) - own[_LOG_SCALE])
            if fits_shapes and fits_scales and math.fabs(own[_SERIES]) > 30:
                # The state is too far from its values for the series, so match their logs' moments.
                variance = maximum(own[_SQUARE] - mean * mean, 1e-14 * own[_SQUARE])
                r = minimum(_LOG_SD / math.sqrt(variance), largest)
                offset = mean + np.euler_gamma / r
            else:
                if fits_shapes:
                    # The last moment bounds what the series omits, unless centring rounded it away.
                    spread = math.fabs(own[_N_SUMS - 1]) ** (1 / _DEGREE)
                    reach = 2 / maximum(spread, 0.1 * math.fabs(own[_SERIES + 1]) + 1e-9)
                    high = minimum(1 + reach, largest)
                    low = minimum(maximum(1 - reach, 1e-3), high)
                    for _ in range(56):  # Q is concave in r, so bisect its slope.
                        r = math.sqrt(low * high)
                        value, slope = _log_mean_power(own, r)
                        ratio = 1.0 if fits_scales else math.exp(value - r * offset)
                        rises = 1 / r + mean - offset > (slope - offset) * ratio
                        low, high = (r, high) if rises else (low, r)
                offset = maximum(_log_mean_power(own, r)[0] / r, mean)  # By Jensen's inequality.
            shapes[k, d] = r * old
            scales[k, d] = math.exp(minimum(own[_LOG_SCALE] + offset / old, 709.0))


@kernel
def _q_terms(averages: Array, shapes: Array, scales: Array, out: Array) -> None:
    """Write Q and its derivatives by the shapes and the scales to the three rows of `out`."""
    for k in range(len(shapes)):
        for d in range(shapes.shape[1]):
            own, shape, scale = averages[k, d], shapes[k, d], scales[k, d]
            weight = own[_WEIGHT]
            if weight > LEAST_WEIGHT:
                r, offset = shape / own[_SHAPE], own[_SHAPE] * (math.log(scale) - own[_LOG_SCALE])
                value, slope = _log_mean_power(own, r)
                mean, power = own[_MEAN] - offset, math.exp(value - r * offset)
                out[0, k, d] = weight * (math.log(shape) + r * mean - power)
                out[1, k, d] = weight * (1 / r + mean - (slope - offset) * power) / own[_SHAPE]
                out[2, k, d] = weight * shape * (power - 1) / scale
