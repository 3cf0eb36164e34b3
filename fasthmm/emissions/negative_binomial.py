"""Counts that vary more than Poisson counts do."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.part import Parameter
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.rows import indices, take
from fasthmm._simd.special import deviance, log_peak
from fasthmm._simd.vectors import LANES, load, splat, store, where
from fasthmm._typing import Array
from fasthmm.emissions._exponential import columns, histograms
from fasthmm.emissions._exponential.dispersions import fit_column
from fasthmm.emissions._exponential.histograms import Tally
from fasthmm.emissions.poisson import Poisson

_PARAMETERS = (
    Parameter("means", "e", "non-negative"),
    Parameter("dispersions", "e", "non-negative"),
)
_LEAST_DISPERSION = 1e-40  # Poisson, to every digit.
_LARGEST_TABLE = 2**20
_MEAN, _SIZE, _SUCCESS, _LOG_FAILURE, _LOG_SUM, _CONSTANT = range(6)


@dataclass(eq=False)
class NegativeBinomial(columns.ByColumn):
    """The variance is mean + dispersion · mean², so that a dispersion of 0 gives the Poisson."""

    means: Any = None
    dispersions: Any = None

    discrete = True

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS

    def sizes(self) -> Array:
        """The number of successes, which SciPy calls n."""
        return 1 / np.maximum(self.dispersions, _LEAST_DISPERSION)

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        columns.require_counts(data)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        means = columns.column_means(data.values, 0.5)
        excess = columns.column_means((data.values - means) ** 2, 0.0) - means
        return self.replace(
            means=np.tile(means, (n_states, 1)),
            dispersions=np.tile(np.maximum(excess, 0) / means**2, (n_states, 1)),
        )

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return _NegativeBinomialLikelihoods(self.means, self.sizes(), data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        fitted = {name: value.copy() for name, value in self.values().items()}
        moments = histograms.binned(sums["counts"], sums["moments"], self.means.shape[1])
        scratch = np.empty((2, 2 * len(moments)))
        for d in range(self.means.shape[1]):
            fit_column(moments, d, "means" in free, scratch, *fitted.values())
        return self.with_values({name: fitted[name] for name in fitted.keys() & free})

    def embed(self, data: Dataset) -> Array:
        return np.log1p(data.values, dtype=np.float64)

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        sizes = self.sizes()
        rates = rng.standard_gamma(sizes.take(states, axis=0))
        return rng.poisson(rates * (self.means / sizes).take(states, axis=0))

    def mean(self) -> Array:
        return self.means.copy()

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
        if (is_poisson := self.dispersions <= _LEAST_DISPERSION).any():
            below = np.where(is_poisson, Poisson(self.means).cdf(values), below)
        return columns.count_cdf(counts, below)


class _NegativeBinomialLikelihoods(Likelihoods):
    """Where a table of all counts is smaller than the data, they are looked up and tallied."""

    def __init__(self, means: Array, sizes: Array, data: Dataset) -> None:
        self.means, self.values, self.terms = means, data.values, np.empty((*means.shape, 6))
        _find_terms(means, sizes, self.terms)
        largest, self.width = float(max(data.high, 0)), means.shape[1]
        self.n_counts, self.n_bins = int(largest) + 1, 0
        if self.n_counts <= min(data.n_rows, _LARGEST_TABLE // means.size):
            # Padded to whole vectors by one count at least, whose row of zeros NaN reads.
            counts = np.arange(self.n_counts + LANES - self.n_counts % LANES, dtype=np.float64)
            table = np.empty((len(counts) // LANES, *means.T.shape, LANES))
            _tabulate(counts.reshape(-1, LANES), self.terms, table)
            self.table = table.transpose(0, 3, 1, 2).copy().reshape(-1, len(means))
            self.table[-self.width :] = 0
        else:
            self.n_counts, self.n_bins = 0, histograms.count_bins(largest)
        self.n_statistics = (self.n_counts + histograms.MOMENTS * self.n_bins) * means.size
        self.cost = 0.8 * len(means) + self.width + (6 if self.n_bins else 0.5) * means.size

    def read(self, window: Window) -> Array:
        return window.gather(self.values)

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
def _find_terms(means: Array, sizes: Array, terms: Array) -> None:
    for k in range(len(means)):
        for d in range(means.shape[1]):
            mean, size, own = means[k, d], sizes[k, d], terms[k, d]
            own[_MEAN], own[_SIZE], own[_SUCCESS] = mean, size, size / (size + mean)
            own[_LOG_FAILURE], own[_LOG_SUM] = log(mean / (size + mean)), math.log(size + mean)
            own[_CONSTANT] = log_peak(size) + math.log(size)


@inline
def _log_probability(count: Array, log_count: Array, terms: Array) -> Array:
    """But for `log_peak(count)`. It is size / trials times a binomial of size + count trials."""
    trials, excess = count + terms[_SIZE], (count - terms[_MEAN]) * terms[_SUCCESS]
    log_trials = log(trials)
    misfit = deviance(count, -excess, log_trials - log_count + terms[_LOG_FAILURE])
    misfit += deviance(terms[_SIZE], excess, log_trials - terms[_LOG_SUM])
    return terms[_CONSTANT] - log_trials - log_peak(trials) - misfit


@kernel
def _tabulate(counts: Array, terms: Array, table: Array) -> None:
    for t in range(len(table)):
        count = load(counts, t)
        peak, log_count = log_peak(count), log(count)
        for d in range(terms.shape[1]):
            for k in range(len(terms)):
                store(table, peak + _log_probability(count, log_count, terms[k, d]), t, d, k)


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
                density = peak + _log_probability(count, log_count, terms[k, d])
                before = load(out, t, k) if d else splat(0.0)
                store(out, before + where(count == count, density, 0.0), t, k)
