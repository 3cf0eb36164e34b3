"""How many of a row's trials fell in each column."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._data.dataset import row_slices
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.part import Parameter
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array
from fasthmm.emissions._exponential import columns
from fasthmm.emissions._exponential.trials import TrialLikelihoods

_PARAMETERS = (Parameter("emissionprob", "e", "simplex"),)
_UNKNOWN = np.array([-1.0])


@dataclass(eq=False)
class Multinomial(columns.ByColumn):
    """`emissionprob[k, d]` is the chance that a trial falls in column d, in state k.

    `n_trials` is the total of every row, or an array with the total of each. By default a row
    has as many trials as it shows. A row that is partly missing needs a single `n_trials`.
    """

    emissionprob: Any = None
    n_trials: Any = None

    discrete = True
    takes_vectors = False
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
        totals = self._totals() if data.has_missing else _UNKNOWN
        n_trials = max(int(totals[0]), 0) if len(totals) == 1 else 0
        return TrialLikelihoods(self.emissionprob, n_trials, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        if "emissionprob" not in free:
            return self
        counts = sums["features"][:, 0]
        totals = counts.sum(axis=1, keepdims=True)
        return self.replace(emissionprob=columns.ratio(counts, totals, self.emissionprob))

    def embed(self, data: Dataset) -> Array:
        """The square roots of each row's shares."""
        totals = data.values.sum(axis=1, dtype=np.float64, keepdims=True)
        return np.sqrt(columns.ratio(data.values, totals, np.nan))

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        chances = self.emissionprob / self.emissionprob.sum(axis=1, keepdims=True)
        return rng.multinomial(self._trials_to_draw(), chances.take(states, axis=0))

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
