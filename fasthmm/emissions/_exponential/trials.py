"""Log-densities and statistics of multinomial counts."""

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Statistics, Window
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.special import deviance, log_factorial, log_peak
from fasthmm._simd.vectors import load, maximum, splat, store, where
from fasthmm._typing import Array
from fasthmm.emissions._exponential import columns
from fasthmm.emissions._exponential.linear import LinearLikelihoods, Observed, put_counts


class TrialLikelihoods(LinearLikelihoods):
    """The missing columns of a row act as one, which holds the rest of `n_trials`.

    With an `n_trials` of 0, each row has as many trials as it shows.
    """

    def __init__(self, probabilities: Array, n_trials: int, data: Dataset) -> None:
        self.logs = columns.log_or_never(probabilities)
        super().__init__(self.logs[:, None], np.zeros(probabilities.shape), data)
        self.probabilities, self.n_trials = probabilities, float(n_trials)
        self.linear = max(data.high, n_trials * self.has_missing) < columns.LINEAR_COUNTS
        self.has_rests = self.has_missing and n_trials > 0
        self.cost += (0 if self.linear else 3 * probabilities.size) + 4 * self.has_rests

    def fill(self, values: Array, features: Array) -> None:
        _fill(values, self.n_trials * self.has_rests, columns.log_factorials(), features)

    def _rests(self, window: Window, values: Array) -> tuple[Array, Array]:
        """The trials that fell in missing columns, and each state's chance of those columns."""
        rests, chances = window.buffer(1), window.buffer(len(self.probabilities))
        for begin, end in window.slices(self.cost, 0, len(values)):
            steps = slice(begin, end)
            _find_rests(
                values[steps], self.n_trials, self.probabilities, rests[steps], chances[steps]
            )
        return rests, chances

    def log_density(self, window: Window, observed: Observed, out: Array) -> None:
        values = observed.values
        if self.linear:
            super().log_density(window, observed, out)
            if self.has_rests:
                _add_rests(*self._rests(window, values), columns.log_factorials(), out)
            return
        rests, chances = self._rests(window, values)
        for begin, end in window.slices(self.cost, 0, len(out)):
            steps = slice(begin, end)
            _densities_of_large_counts(
                values[steps],
                self.probabilities,
                self.logs,
                rests[steps],
                chances[steps],
                out[steps],
            )

    def accumulate(
        self, window: Window, observed: Observed, weights: Array, sums: Statistics
    ) -> None:
        super().accumulate(window, observed, weights, sums)
        if self.has_rests:  # Each rest is shared out as the state expects.
            rests, chances = self._rests(window, observed.values)
            own = slice(window.begin, window.end)
            chances[own] = weights[own] * rests[own] / np.maximum(chances[own], 1e-280)
            gaps = np.isnan(observed.values, out=window.buffer(self.shape[2]))
            window.add_outer_products(chances, gaps, shares := np.zeros(self.probabilities.shape))
            sums["features"][:, 0] += shares * self.probabilities


@inline
def _seen_trials(values: Array, t: int) -> tuple[Array, Array]:
    """The total of a row, and whether any of it is seen."""
    total, largest = splat(0.0), splat(-1.0)
    for d in range(values.shape[1]):
        total += maximum(load(values, t, d), 0.0)
        largest = maximum(load(values, t, d), largest)
    return total, largest >= 0.0


@kernel
def _fill(values: Array, n_trials: float, log_factorials: Array, features: Array) -> None:
    for t in range(len(values)):
        total, seen = _seen_trials(values, t)
        base = log_factorial(where(seen, maximum(total, n_trials), 0.0), log_factorials)
        put_counts(values, t, base, log_factorials, features)


@kernel
def _find_rests(
    values: Array, n_trials: float, probabilities: Array, rests: Array, chances: Array
) -> None:
    for t in range(len(values)):
        total, seen = _seen_trials(values, t)
        store(rests, where(seen, maximum(n_trials - total, 0.0), 0.0), t, 0)
        for k in range(len(probabilities)):
            chance = splat(0.0)
            for d in range(values.shape[1]):
                chance += where(load(values, t, d) >= 0.0, 0.0, load(probabilities, k, d))
            store(chances, chance, t, k)


@kernel
def _add_rests(rests: Array, chances: Array, log_factorials: Array, out: Array) -> None:
    for t in range(len(out)):
        rest = load(rests, t, 0)
        orders = log_factorial(rest, log_factorials)
        for k in range(out.shape[1]):
            term = where(rest > 0.0, rest * log(load(chances, t, k)) - orders, 0.0)
            store(out, load(out, t, k) + term, t, k)


@kernel
def _densities_of_large_counts(
    values: Array, probabilities: Array, logs: Array, rests: Array, chances: Array, out: Array
) -> None:
    """Independent Poisson counts, given their total."""
    for t in range(len(out)):
        rest = load(rests, t, 0)
        total = _seen_trials(values, t)[0] + rest
        peak = log_peak(rest) - log_peak(total)
        for k in range(len(probabilities)):
            mean = total * load(chances, t, k)
            misfit = deviance(rest, mean - rest, log(mean / rest))
            store(out, peak - misfit, t, k)
        for d in range(values.shape[1]):
            count = load(values, t, d)
            peak, log_scale = log_peak(count), log(total / count)
            for k in range(len(probabilities)):
                shortfall = total * load(probabilities, k, d) - count
                misfit = deviance(count, shortfall, load(logs, k, d) + log_scale)
                store(out, load(out, t, k) + where(count == count, peak - misfit, 0.0), t, k)
