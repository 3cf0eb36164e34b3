"""Counts that vary more than Poisson counts do."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.rows import indices, take
from fasthmm._simd.special import deviance, digamma_gap, log_peak
from fasthmm._simd.vectors import LANES, load, maximum, minimum, splat, store, where
from fasthmm._typing import Array, Values
from fasthmm.emissions import _by_column as columns
from fasthmm.emissions import _histograms as histograms
from fasthmm.emissions._histograms import Tally
from fasthmm.emissions._zeros import (
    ZERO_MASS,
    WithZeroMass,
    ZeroInflatedLikelihoods,
    explain_zeros,
    q_of_outcomes,
)
from fasthmm.emissions.poisson import Poisson

_PARAMETERS = (
    Parameter("means", "e", "non-negative"),
    Parameter("dispersions", "e", "non-negative"),
    ZERO_MASS,
)
LEAST_DISPERSION = 1e-40  # Poisson, to every digit.
# A state of zeros with a trace of other counts would go on for ever.
_LARGEST_LOG_DISPERSION = math.log(1e12)
_NEARLY_POISSON = 1e-6  # Of dispersion · mean. Below it, moments have more digits than slopes.
_LARGEST_TABLE = 2**20
_MEAN, _SIZE, _SUCCESS, _LOG_FAILURE, _LOG_SUM, _CONSTANT = range(6)


@dataclass(eq=False)
class NegativeBinomial(WithZeroMass):
    """Counts with mean μ and variance μ + dispersion · μ².

    With r = 1 / dispersion, the probability is Γ(x + r) / (Γ(r) x!) · rʳ μˣ / (r + μ)ʳ⁺ˣ. The
    columns are independent given the state.

    Parameters
    ----------
    means : array-like of shape (K, D) or (K,), optional
        μ.
    dispersions : array-like of shape (K, D) or (K,), optional
        From 0 up. Counts that vary no more than Poisson counts get 0, which is the Poisson.
    zero_mass : bool or array-like of shape (K, D) or (K,), default False
        The chance of an extra zero, which takes the place of a count. True has it fitted.

    Examples
    --------
    >>> from fasthmm.emissions import NegativeBinomial
    >>> X, states = [2, 3, 4, 0, 10, 50], [0, 0, 0, 1, 1, 1]
    >>> family = fasthmm.HMM(2, NegativeBinomial()).fit(X, states=states).emission_
    >>> family.means.ravel(), family.dispersions.ravel() > 0
    (array([ 3., 20.]), array([False,  True]))
    """

    means: Values = None
    dispersions: Values = None
    zero_mass: Values = False

    discrete = True
    is_recordable = True

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS[: 2 + self.has_zeros]

    def sizes(self) -> Array:
        """The number of successes, which SciPy calls n.

        Returns
        -------
        ndarray of shape (K, D)
            1 / dispersion, and 1e40 for a dispersion of 0.

        Examples
        --------
        >>> from fasthmm.emissions import NegativeBinomial
        >>> NegativeBinomial(means=[3.0], dispersions=[0.25]).checked(1).sizes()
        array([[4.]])
        """
        return 1 / np.maximum(self.dispersions, LEAST_DISPERSION)

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        columns.require_counts(data)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        means = columns.column_means(data.values, 0.5)
        excess = columns.column_means((data.values - means) ** 2, 0.0) - means
        return self.replace(
            means=np.tile(means, (n_states, 1)),
            dispersions=np.tile(np.maximum(excess, 0) / means**2, (n_states, 1)),
        )._with_first_mass(n_states, data, 0.5)

    def likelihoods(self, data: Dataset) -> Likelihoods:
        own = _NegativeBinomialLikelihoods(self.means, self.dispersions, data)
        if not self.has_zeros:
            return own
        return ZeroInflatedLikelihoods(own, self._log_zeros(), self.zero_mass)

    def _log_zeros(self) -> Array:
        _find_log_zeros(self.means, self.dispersions, logs := np.empty(self.means.shape))
        return logs

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        points = histograms.quadrature(sums["counts"], sums["moments"], self.means.shape[1])
        new, old = np.empty((3, *self.means.shape)), (self.means, self.dispersions)
        fits = "means" in free, "dispersions" in free
        if self.has_zeros:
            zeros = sums["outcomes"], self.zero_mass, "zero_mass" in free
            _maximize_with_mass(*points, *fits, *old, *zeros, new)
        else:
            _maximize(*points, *fits, *old, new)
        return self._with_estimates(new, free)

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        x, weights, used = histograms.quadrature(
            sums["counts"], sums["moments"], self.means.shape[1]
        )
        is_used = np.arange(x.shape[2]) < used[..., None]
        x, weights = np.where(is_used, x.clip(0), 0), np.where(is_used, weights, 0)
        if not self.has_zeros:
            return self._q_of_counts(x, weights)
        more, zeros, by_mass = q_of_outcomes(
            sums["outcomes"], log_zeros := self._log_zeros(), self.zero_mass
        )
        # The family's own zeros give the right gradient, but `more` has their value already.
        value, gradient = self._q_of_counts(np.dstack([x, 0 * zeros]), np.dstack([weights, zeros]))
        return value + more - float((zeros * log_zeros).sum()), gradient | {"zero_mass": by_mass}

    def _q_of_counts(self, x: Array, weights: Array) -> tuple[float, dict[str, Array]]:
        means, sizes = self.means[..., None], self.sizes()[..., None]
        value, slopes = columns.log_terms((weights * x).sum(axis=2), self.means)
        excess = (x - means) / (sizes + means)
        log_ratio = np.where(
            excess > -0.5, np.log1p(excess.clip(-0.5)), np.log((sizes + x) / (sizes + means))
        )
        (own, own_slope), (joint, joint_slope) = map(columns.gamma_terms, (sizes, sizes + x))
        value += float((weights * (own - joint + (sizes + x) * log_ratio)).sum())
        by_dispersion = np.where(
            np.maximum(means, 1) < _NEARLY_POISSON * sizes,
            ((x - means) ** 2 - x) / 2,
            sizes**2 * (excess - log_ratio + (joint_slope - own_slope)),
        )
        return value, {
            "means": slopes - (weights * (1 + excess)).sum(axis=2),
            "dispersions": (weights * by_dispersion).sum(axis=2),
        }

    def embed(self, data: Dataset) -> Array:
        return np.log1p(data.values, dtype=np.float64)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        sizes = self.sizes()
        rates = rng.standard_gamma(sizes.take(states, axis=0))
        counts = rng.poisson(rates * (self.means / sizes).take(states, axis=0))
        return self._zeroed(counts, states, rng)

    def mean(self) -> Array:
        return self.means * (1 - self.zero_mass)

    def cdf(self, values: Array) -> Array:
        from scipy.special import betainc, betaincc

        counts, sizes = np.floor(values[:, None]), self.sizes()
        above, total = np.clip(counts, 0, 1e100) + 1, sizes + self.means
        success, failure = sizes / total, self.means / total
        direct = success < failure  # Whichever chance is the smaller has its digits.
        shapes = np.where(direct, sizes, above), np.where(direct, above, sizes)
        found = betainc(*shapes, np.minimum(success, failure))
        below = np.where(direct, found, 1 - found)
        # The complement's own function is many times slower, so it takes only what would cancel.
        low = ~direct & (below < 0.01)
        below[low] = betaincc(
            shapes[0][low], shapes[1][low], np.broadcast_to(failure, low.shape)[low]
        )
        if (is_poisson := self.dispersions <= LEAST_DISPERSION).any():
            below = np.where(is_poisson, Poisson(self.means).cdf(values), below)
        return self._cdf_with_mass(values, columns.count_cdf(counts, below))


class _NegativeBinomialLikelihoods(Likelihoods):
    """Where a table of all counts is smaller than the data, they are looked up and tallied."""

    def __init__(self, means: Array, dispersions: Array, data: Dataset) -> None:
        self.means, self.values, self.terms = means, data.values, np.empty((*means.shape, 6))
        _find_terms(means, dispersions, self.terms)
        largest, self.width = float(max(data.high, 0)), means.shape[1]
        self.n_counts, self.n_bins = int(largest) + 1, 0
        if self.n_counts <= min(data.n_rows, _LARGEST_TABLE // means.size):
            # Padded to whole vectors by one count at least, whose row of zeros NaN reads.
            counts = np.arange(self.n_counts + LANES - self.n_counts % LANES, dtype=np.float64)
            table = np.empty((len(counts) // LANES, *means.T.shape, LANES))
            _tabulate(counts.reshape(-1, LANES), self.terms, table)
            table = recordable.rearranged(table, lambda each: each.transpose(0, 3, 1, 2))
            self.table = table.reshape(-1, len(means))
            recordable.assign(self.table[-self.width :], np.zeros(means.T.shape))
        else:
            self.n_counts, self.n_bins = 0, histograms.count_bins(largest)
        self.n_statistics = (self.n_counts + histograms.MOMENTS * self.n_bins) * means.size
        self.cost = 0.8 * len(means) + self.width + (6 if self.n_bins else 0.5) * means.size

    def read(self, window: Window) -> Array:
        return window.gather(self.values)

    def observe(self, window: Window, values: Array) -> Array:
        return values

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        for begin, end in window.slices(self.cost, 0, len(out)):
            if self.n_bins:
                _densities(observed[begin:end], self.terms, out[begin:end])
            else:
                _look_up(observed[begin:end], self.table, out[begin:end])

    def new_statistics(self) -> Statistics:
        return {
            "counts": Tally(self.n_counts * self.width, len(self.means)),
            "moments": Tally(self.n_bins * self.width * histograms.MOMENTS, len(self.means)),
        }

    def accumulate(self, window: Window, observed: Array, weights: Array, sums: Statistics) -> None:
        add = histograms.add_moments if self.n_bins else histograms.add_counts
        tally = sums["moments" if self.n_bins else "counts"]
        for begin, end in window.slices(self.cost, window.begin, window.end):
            add(observed[begin:end], weights[begin:end], tally.table)


@kernel
def _find_terms(means: Array, dispersions: Array, terms: Array) -> None:
    for k in range(len(means)):
        for d in range(means.shape[1]):
            mean, size = load(means, k, d), 1 / maximum(load(dispersions, k, d), LEAST_DISPERSION)
            store(terms, mean, k, d, _MEAN)
            store(terms, size, k, d, _SIZE)
            store(terms, size / (size + mean), k, d, _SUCCESS)
            store(terms, math.log(mean / (size + mean)), k, d, _LOG_FAILURE)
            store(terms, math.log(size + mean), k, d, _LOG_SUM)
            store(terms, log_peak(size) + math.log(size), k, d, _CONSTANT)


@inline
def binomial_misfit(
    count: Any,
    size: float,
    excess: Any,
    log_count: Any,
    log_trials: Any,
    log_failure: Any,
    log_sum: Any,
) -> Any:
    """Half a count's deviance. The sum is size + mean; `excess` is (count - mean) · success."""
    misfit = deviance(count, -excess, log_trials - log_count + log_failure)
    return misfit + deviance(size, excess, log_trials - log_sum)


@inline
def _log_probability(count: Array, log_count: Array, terms: Array, k: int, d: int) -> Array:
    """But for `log_peak(count)`. It is size / trials times a binomial of size + count trials."""
    size = load(terms, k, d, _SIZE)
    excess = (count - load(terms, k, d, _MEAN)) * load(terms, k, d, _SUCCESS)
    log_trials = log(count + size)
    logs = log_count, log_trials, load(terms, k, d, _LOG_FAILURE), load(terms, k, d, _LOG_SUM)
    misfit = binomial_misfit(count, size, excess, *logs)
    return load(terms, k, d, _CONSTANT) - log_trials - log_peak(count + size) - misfit


@kernel
def _tabulate(counts: Array, terms: Array, table: Array) -> None:
    for t in range(len(table)):
        count = load(counts, t)
        peak, log_count = log_peak(count), log(count)
        for d in range(terms.shape[1]):
            for k in range(len(terms)):
                store(table, peak + _log_probability(count, log_count, terms, k, d), t, d, k)


@kernel
def _look_up(values: Array, table: Array, out: Array) -> None:
    size = values.shape[1]
    for t in range(len(out)):
        for d in range(size):
            count = load(values, t, d)
            rows = indices(where(count == count, count * size + d, len(table) - 1.0))
            for k in range(out.shape[1]):
                store(out, take(table, rows, k) + (load(out, t, k) if d else splat(0.0)), t, k)


@kernel
def _densities(values: Array, terms: Array, out: Array) -> None:
    for t in range(len(out)):
        for d in range(values.shape[1]):
            count = load(values, t, d)
            peak, log_count = log_peak(count), log(count)
            for k in range(len(terms)):
                density = peak + _log_probability(count, log_count, terms, k, d)
                before = load(out, t, k) if d else splat(0.0)
                store(out, before + where(count == count, density, 0.0), t, k)


@kernel
def _fit_counts(
    points: Array,
    weights: Array,
    n: int,
    fits_mean: bool,
    fits_dispersion: bool,
    mean: float,
    dispersion: float,
) -> tuple[float, float]:
    """The likeliest mean and dispersion. It rescales the n `weights` to a sum of 1."""
    total = average = 0.0
    for i in range(n):
        total += load(weights, i)
    if not total > 0:
        return mean, dispersion
    for i in range(n):
        store(weights, load(weights, i) / total, i)
        average += load(weights, i) * load(points, i)
    mean = average if fits_mean else mean
    return mean, _likeliest_dispersion(mean, points, weights, n) if fits_dispersion else dispersion


@kernel
def _maximize(
    points: Array,
    weights: Array,
    used: Array,
    fits_means: bool,
    fits_dispersions: bool,
    means: Array,
    dispersions: Array,
    new: Array,
) -> None:
    """Write the likeliest means and dispersions to the first two rows of `new`."""
    for k in range(len(means)):
        for d in range(means.shape[1]):
            new[0, k, d], new[1, k, d] = _fit_counts(
                points[k, d],
                weights[k, d],
                used[k, d],
                fits_means,
                fits_dispersions,
                means[k, d],
                dispersions[k, d],
            )


@inline
def _log_zero(mean: float, dispersion: float) -> float:
    dispersion = maximum(dispersion, LEAST_DISPERSION)
    return -math.log1p(dispersion * mean) / dispersion


@kernel
def _find_log_zeros(means: Array, dispersions: Array, logs: Array) -> None:
    for k in range(len(means)):
        for d in range(means.shape[1]):
            logs[k, d] = _log_zero(means[k, d], dispersions[k, d])


@kernel
def _log_zero_after(zeros: float, arguments: tuple[Any, ...]) -> float:
    """Fit positive counts of the weight `others`, and `zeros` in the spare place after them."""
    points, weights, n, others, fits_mean, fits_dispersion, found = arguments
    total = 0.0
    for i in range(n):
        total += weights[i]
    for i in range(n if total > 0 else 0):
        weights[i] *= others / total
    points[n], weights[n] = 0.0, zeros
    found[0], found[1] = _fit_counts(
        points, weights, n + 1, fits_mean, fits_dispersion, found[0], found[1]
    )
    return _log_zero(found[0], found[1])


@kernel
def _maximize_with_mass(
    points: Array,
    weights: Array,
    used: Array,
    fits_means: bool,
    fits_dispersions: bool,
    means: Array,
    dispersions: Array,
    outcomes: Array,
    mass: Array,
    fits_mass: bool,
    new: Array,
) -> None:
    """Write the likeliest means, dispersions and masses at zero to the rows of `new`."""
    for k in range(len(means)):
        for d in range(means.shape[1]):
            new[0, k, d], new[1, k, d] = means[k, d], dispersions[k, d]
            zeros, others = outcomes[k, 0, d], outcomes[k, 1, d]
            counts = (
                points[k, d],
                weights[k, d],
                used[k, d],
                others,
                fits_means,
                fits_dispersions,
                new[:, k, d],
            )
            before = _log_zero(means[k, d], dispersions[k, d])
            own, new[2, k, d] = explain_zeros(
                _log_zero_after, counts, before, zeros, others, mass[k, d], fits_mass
            )
            _log_zero_after(own, counts)


@kernel
def _likeliest_dispersion(mean: float, points: Array, weights: Array, n: int) -> float:
    """For n weights that sum to 1. There is one maximum, at 0 unless variance exceeds mean."""
    excess = 0.0
    for i in range(n):
        count = load(points, i)
        excess += load(weights, i) * ((count - mean) * (count - mean) - count)
    if excess <= 0 or mean == 0:
        return 0.0
    new = minimum(math.log(excess) - 2 * math.log(mean), _LARGEST_LOG_DISPERSION)
    if math.exp(new) * maximum(mean, 1.0) < _NEARLY_POISSON:
        return math.exp(new)
    old, old_slope, stride = new, 0.0, 0.25
    for _ in range(100):  # Stride until the root is passed, then close in by false position.
        size = math.exp(-new)
        gap, slope = digamma_gap(size), 0.0
        for i in range(n):
            count = load(points, i)
            log_ratio = math.log((size + count) / (size + mean))
            divergence = deviance(1.0, (count - mean) / (size + mean), log_ratio)
            slope += load(weights, i) * (divergence + (digamma_gap(size + count) - gap))
        slope *= size  # The derivative of the log-likelihood by the log of the dispersion.
        if slope == 0 or (slope > 0 and new == _LARGEST_LOG_DISPERSION):
            break
        if old_slope == 0 or (stride > 0 and (slope > 0) == (old_slope > 0)):
            old, old_slope = new, slope
            new = minimum(new + math.copysign(stride, slope), _LARGEST_LOG_DISPERSION)
            stride = 2 * stride
            last, last_slope = old, slope
            continue
        stride = 0.0
        if (slope > 0) == (last_slope > 0):  # Anderson and Björck's way to free a stuck end.
            old_slope *= 1 - slope / last_slope if math.fabs(slope) < math.fabs(last_slope) else 0.5
        else:
            old, old_slope = last, last_slope
        last, last_slope = new, slope
        new -= slope * (new - old) / (slope - old_slope)
        if math.fabs(new - last) < 1e-9:
            break
    return math.exp(new)
