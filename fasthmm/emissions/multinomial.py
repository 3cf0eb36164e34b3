"""How many of a row's trials fell in each column."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._data.dataset import row_slices
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.special import deviance, log_factorial, log_peak
from fasthmm._simd.vectors import load, maximum, splat, store, where
from fasthmm._typing import Array, Values
from fasthmm.emissions import _by_column as columns
from fasthmm.emissions._by_column import LEAST_WEIGHT
from fasthmm.emissions._linear import (
    LinearLikelihoods,
    Observed,
    add_poisson_densities,
    find_count_terms,
    put_counts,
)

_PARAMETERS = (Parameter("emissionprob", "e", "simplex"),)
_UNKNOWN = np.array([-1.0])


@dataclass(eq=False)
class Multinomial(columns.ByColumn):
    """How many of a row's trials fell in each column, with probability (Σ xᵢ)! Π pᵢ^xᵢ / xᵢ!.

    Parameters
    ----------
    emissionprob : array-like of shape (K, D), optional
        p, the chance that a trial falls in each column. Each row sums to 1.
    n_trials : int or array-like of shape (T,), optional
        The total of every row, or of each. By default a row has as many trials as it shows. A
        partly missing row needs a single total, of which its missing columns share the rest.
        `sample` needs one too, and takes it from the fit if all rows agreed.

    Examples
    --------
    >>> from fasthmm.emissions import Multinomial
    >>> model = fasthmm.HMM(2, Multinomial()).fit([[4, 1], [5, 0], [1, 4]], states=[0, 0, 1])
    >>> model.emission_.emissionprob
    array([[0.9, 0.1],
           [0.2, 0.8]])
    """

    emissionprob: Values = None
    n_trials: int | Values = None

    discrete = True
    takes_vectors = False
    is_recordable = True
    # The total that all rows had in the last fit.
    _fitted_trials: int | None = field(default=None, init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return _PARAMETERS

    def _totals(self) -> Array:
        """`n_trials`, checked: one total, or one for each row."""
        if self.n_trials is None:
            return _UNKNOWN
        totals = checks.as_floats(self.n_trials, "n_trials").ravel()
        checks.require_non_negative(totals, "n_trials", "from 0 up", columns.COUNT_LIMIT)
        if not totals.size or (totals % 1).any():
            raise ValueError(f"n_trials must hold whole numbers, but is {self.n_trials!r}")
        return totals[:1] if (totals == totals[0]).all() else totals

    def _trials_to_draw(self) -> int:
        totals = self._totals()
        if len(totals) == 1 and totals[0] >= 0:
            return int(totals[0])
        if self.n_trials is None and self._fitted_trials is not None:
            return self._fitted_trials
        raise ValueError(f"this needs a single n_trials, but n_trials is {self.n_trials!r}")

    def check_data(self, data: Dataset) -> None:
        if data.n_columns == 1:
            raise ValueError(
                "X has one column, but multinomial counts have one for each outcome; "
                "for one symbol a step use CategoricalHMM or Categorical"
            )
        super().check_data(data)
        columns.require_counts(data)
        totals = self._totals()
        if len(totals) not in (1, data.n_rows):
            raise ValueError(f"n_trials has {len(totals)} entries, but X has {data.n_rows} rows")
        if (self.n_trials is None and not data.has_missing) or (row := _misfit(data, totals)) < 0:
            return
        gaps, total = np.isnan(data.values[row]), np.nansum(data.values[row], dtype=np.float64)
        if gaps.any() and (self.n_trials is None or len(totals) > 1):
            place = data.origin.place(data.bounds, row, int(gaps.argmax()))
            raise ValueError(
                f"X has a partly missing row at {place}, which needs a single n_trials"
            )
        expected = totals[row % len(totals)]
        raise ValueError(f"row {row} of X sums to {total:.0f}, but n_trials is {expected:.0f}")

    def prepare(self, n_states: int, data: Dataset) -> Self:
        total = None
        if self.n_trials is None:
            first = np.nansum(data.values[:1024], axis=1, dtype=np.float64).max(keepdims=True)
            total = int(first[0]) if _misfit(data, first) < 0 else None
        family = super().prepare(n_states, data)
        return family.replace(_fitted_trials=total, closed_form=not data.has_missing)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        means = columns.column_means(data.values, 0.5)
        return self.replace(emissionprob=np.tile(means / means.sum(), (n_states, 1)))

    def likelihoods(self, data: Dataset) -> Likelihoods:
        totals = recordable.once(self._totals) if data.has_missing else _UNKNOWN
        n_trials = max(int(totals[0]), 0) if len(totals) == 1 else 0
        return _MultinomialLikelihoods(self.emissionprob, n_trials, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        if "emissionprob" not in free:
            return self
        _maximize(sums["features"], self.emissionprob, new := np.empty(self.emissionprob.shape))
        return self.replace(emissionprob=new)

    def named_statistics(self, sums: Statistics) -> dict[str, Array]:
        return {"obs": sums["features"][:, 0].copy()}

    def revised_statistics(self, sums: Statistics, named: Statistics) -> Statistics:
        features = sums["features"].copy()
        features[:, 0] = named["obs"]
        return sums | {"features": features}

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        value, slopes = columns.log_terms(sums["features"][:, 0], self.emissionprob)
        return value, {"emissionprob": slopes}

    def embed(self, data: Dataset) -> Array:
        """The square roots of each row's shares."""
        totals = data.values.sum(axis=1, dtype=np.float64, keepdims=True)
        return np.sqrt(columns.ratio(data.values, totals, np.nan))

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        chances = self.emissionprob / self.emissionprob.sum(axis=1, keepdims=True)
        return rng.multinomial(self._trials_to_draw(), chances.take(states, axis=0))

    def sample_like(self, data: Dataset, states: Array, rng: np.random.Generator) -> Array:
        totals = np.nansum(data.values, axis=1) if self.n_trials is None else self.n_trials
        chances = self.emissionprob / self.emissionprob.sum(axis=1, keepdims=True)
        return rng.multinomial(np.asarray(totals, np.int64), chances.take(states, axis=0))

    def mean(self) -> Array:
        try:
            return self._trials_to_draw() * self.emissionprob
        except ValueError as error:
            raise NotImplementedError(error) from None  # How a family says that it has no mean.

    def cdf(self, values: Array) -> Array:
        from scipy.special import betaincc

        counts, n_trials = np.floor(values[:, None]), self._trials_to_draw()
        below = betaincc(counts + 1, n_trials - counts, np.minimum(self.emissionprob, 1))
        return columns.count_cdf(counts, np.where(counts < n_trials, below, 1.0))

    def row_cdf(self, data: Dataset, weights: Array) -> Array:
        if self.n_trials is not None and np.ptp(self.n_trials) == 0:
            return super().row_cdf(data, weights)
        values = np.nan_to_num(data.values.astype(np.float64), copy=False)
        totals, shares = values.sum(axis=1), np.empty((len(values), *self.emissionprob.shape))
        for total in np.unique(totals):  # Each row has as many trials as it shows.
            rows = totals == total
            shares[rows] = self.replace(n_trials=total)._mid_cdf(values[rows])
        return shares


def _misfit(data: Dataset, totals: Array) -> int:
    """The first row that does not agree with `totals`, or -1."""
    for rows in row_slices(*data.values.shape):
        row = _first_misfit(
            data.values[rows], totals[rows] if len(totals) > 1 else totals, len(totals) == 1
        )
        if row >= 0:
            return rows.start + row
    return -1


@kernel
def _first_misfit(values: Array, totals: Array, single: bool) -> int:
    """A total of -1 admits any row that is not partly missing."""
    for row in range(len(values)):
        total, n_seen, expected = 0.0, 0, totals[0 if single else row]
        for d in range(values.shape[1]):
            seen = values[row, d] == values[row, d]
            total += values[row, d] if seen else 0.0
            n_seen += seen
        if n_seen == values.shape[1]:
            if total != expected and expected >= 0:
                return row
        elif n_seen and (total > expected or not single):
            return row
    return -1


class _MultinomialLikelihoods(LinearLikelihoods):
    """The missing columns of a row act as one, which holds the rest of `n_trials`.

    With an `n_trials` of 0, each row has as many trials as it shows.
    """

    def __init__(self, probabilities: Array, n_trials: int, data: Dataset) -> None:
        self.terms = np.empty((len(probabilities), 2, data.n_columns))
        find_count_terms(probabilities, 0.0, self.terms)
        super().__init__(self.terms, data)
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
                self.terms,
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
            gaps, shares = window.buffer(self.shape[2]), recordable.zeros(self.probabilities.shape)
            _weigh_rests(observed.values, weights, rests, window.begin, window.end, chances, gaps)
            window.add_outer_products(chances, gaps, shares)
            _add_shares(shares, self.probabilities, sums["features"])


@kernel
def _maximize(features: Array, old: Array, new: Array) -> None:
    for k in range(len(old)):
        total = 0.0
        for d in range(old.shape[1]):
            total += load(features, k, 0, d)
        for d in range(old.shape[1]):
            share = load(features, k, 0, d) / total
            store(new, share if total > LEAST_WEIGHT else load(old, k, d), k, d)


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
def _weigh_rests(
    values: Array, weights: Array, rests: Array, begin: int, end: int, chances: Array, gaps: Array
) -> None:
    """Turn `chances` into weight · rest / chance, and mark the missing values in `gaps`."""
    for t in range(begin, end):
        for k in range(chances.shape[1]):
            trials = load(weights, t, k) * load(rests, t, 0)
            store(chances, trials / maximum(load(chances, t, k), 1e-280), t, k)
        for d in range(values.shape[1]):
            store(gaps, where(load(values, t, d) >= 0.0, 0.0, 1.0), t, d)


@kernel
def _add_shares(shares: Array, probabilities: Array, features: Array) -> None:
    for k in range(len(shares)):
        for d in range(shares.shape[1]):
            counts = load(shares, k, d) * load(probabilities, k, d)
            store(features, load(features, k, 0, d) + counts, k, 0, d)


@kernel
def _densities_of_large_counts(
    values: Array, probabilities: Array, terms: Array, rests: Array, chances: Array, out: Array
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
        add_poisson_densities(values, t, total, probabilities, terms, out)
