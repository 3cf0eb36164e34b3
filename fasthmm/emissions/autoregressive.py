"""Real vectors that follow a linear recursion of their own in each state."""

from collections.abc import Set
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._data.dataset import row_slices
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.part import Parameter
from fasthmm._typing import Array
from fasthmm.emissions._around_gaussian import AroundGaussian
from fasthmm.emissions._normal import floors, shapes
from fasthmm.emissions._normal.lags import LagLikelihoods, run_recursion
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions._normal.regression import Regression
from fasthmm.emissions.gaussian import Gaussian, minding_gaps

_INTERCEPTS = Parameter("intercepts", "m", "real")
_COEFFICIENTS = Parameter("coefficients", "a", "real")
_NEARBY_ROWS = 15  # Over which `embed` judges the dynamics.
_MOST_PRODUCTS = 32  # Of pairs of columns and lags in `embed`; past it, each column's own lags.
_ROUNDING_OF_SUMS = 100.0  # The variance of a prediction's rounding, in that of one value's.


@dataclass(eq=False)
class Autoregressive(AroundGaussian):
    """In state k, x[t] = `intercepts[k]` + Σ `coefficients[k, i]` @ x[t - 1 - i] + normal noise.

    `intercepts` is `(K, D)` and `coefficients` is `(K, order, D, D)`. `covars`, `covariance_type`
    and `min_covar` describe the noise as in `Gaussian`. The first `order` rows of a sequence are
    conditioned on, and a row with a missing lag has no emission.
    """

    order: int = 1
    intercepts: Any = None
    coefficients: Any = None
    covars: Any = None
    covariance_type: str = "full"
    min_covar: float | None = None

    @property
    def n_lags(self) -> int:  # type: ignore[override]
        return checks.read_count(self.order, "order")

    def parameters(self) -> tuple[Parameter, ...]:
        return _INTERCEPTS, _COEFFICIENTS, self.as_normal().parameters()[1]

    def _means_and_covars(self) -> tuple[Any, Any]:
        return self.intercepts, self.covars

    def checked(self, n_states: int) -> Self:
        covars = self.as_normal().replace(means=None).checked(n_states).covars
        family = super(Autoregressive, self.replace(covars=covars)).checked(n_states)
        size, order = family.n_columns() or 0, self.n_lags
        if family.intercepts is not None:
            meaning = "(n_components, n_features)"
            checks.require_shape(family.intercepts, "intercepts_", (n_states, size), meaning)
        if family.coefficients is not None:
            meaning = "(n_components, order, n_features, n_features)"
            shape = (n_states, order, size, size)
            checks.require_shape(family.coefficients, "coefficients_", shape, meaning)
        return family

    def n_columns(self) -> int | None:
        size = self.as_normal().replace(means=None).n_columns()
        shown = (
            each.shape[-1] for each in (self.intercepts, self.coefficients) if each is not None
        )
        return size or next(shown, None)

    def prepare(self, n_states: int, data: Dataset) -> Self:
        width = (self.n_lags + 1) * data.n_columns
        what = f"the moments of {n_states:,} states and {width:,} lagged columns"
        checks.require_room(n_states * width**2, what, "Try a lower order.")
        family = minding_gaps(super().prepare(n_states, data), data, fills_gaps=True)
        if self.min_covar or data.n_rows < 2:
            return family
        # A series that wanders has noise far finer than the spacing of a sample of its values.
        stride = floors.sample_stride(data.n_rows - 1)
        later, earlier = data.values[1::stride].astype(np.float64), data.values[:-1:stride]
        floor = np.minimum(family._floor, floors.resolution(later - earlier) ** 2)
        rounding = floors.floor_at(np.fmax.reduce(abs(later), initial=0), np.zeros(1))
        return family.replace(_floor=np.maximum(floor, _ROUNDING_OF_SUMS * rounding))

    def count_informative(self, data: Dataset) -> Array:
        """The rows that have a value and all their lags, and those that gaps silence."""
        n_rows = n_usable = data.n_rows - self.n_lags * data.n_sequences
        if data.has_missing:
            is_whole, is_usable = np.empty((2, data.n_rows), bool)
            for rows in row_slices(*data.values.shape):
                seen = data.values[rows] == data.values[rows]
                is_whole[rows], is_usable[rows] = seen.all(axis=1), seen.any(axis=1)
            for lag in range(1, self.n_lags + 1):
                is_usable[lag:] &= is_whole[:-lag]
                is_usable[data.bounds[:-1] + lag - 1] = False
            n_usable = int(np.count_nonzero(is_usable))
        return np.array([n_usable, n_rows - n_usable])

    def require_informative(self, counts: Array, n_states: int) -> None:
        n_needed = n_states * (self.n_lags * len(self._floor) + 2)
        if counts[0] < n_needed and counts[1]:
            raise ValueError(
                f"gaps leave only {counts[0]} of {counts.sum()} rows with a value and all "
                f"{self.n_lags} lags, but {n_states} states of this autoregression need at least "
                f"{n_needed}. Lower the order, or drop the rows that are missing by design and "
                "any column that is always missing"
            )

    def _slopes(self) -> Array:
        """The coefficients as `(K, D, order · D)`, with the oldest lag first."""
        by_column = self.coefficients[:, ::-1].transpose(0, 2, 1, 3)
        return by_column.copy().reshape(*self.intercepts.shape, -1)

    def _with_history(self, data: Dataset) -> Array:
        """Each row after its lags, as `(T, order + 1, D)`; NaN for lags before its sequence."""
        rows = np.arange(data.n_rows)[:, None] + np.arange(-self.n_lags, 1)
        inside = rows >= data.bounds[:-1].repeat(data.lengths)[:, None]
        values = data.values.astype(np.float64, copy=False).take(rows, axis=0, mode="clip")
        values[~inside] = np.nan
        return values

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        noise, size = self.as_normal().initialize(1, data, rng), data.n_columns
        coefficients = np.zeros((1, self.n_lags, size, size))
        family = self.replace(
            intercepts=noise.means, coefficients=coefficients, covars=noise.covars
        )
        rows = self._with_history(data).reshape(data.n_rows, -1)
        rows = rows[~np.isnan(rows).any(axis=1)]
        if len(rows) > 2 * rows.shape[1]:  # Fewer would be fitted all too well.
            moments = Moments.of_rows(rows[None], np.ones((len(rows), 1)))
            sums = {"regression": Regression(family._slopes(), moments)}
            family = family.m_step(sums, family.values().keys())
        return family.take_states(np.zeros(n_states, np.int64))

    def likelihoods(self, data: Dataset) -> Likelihoods:
        covars = shapes.as_matrices(self.covars, self.covariance_type, *self.intercepts.shape)
        return LagLikelihoods(self.intercepts, self._slopes(), covars, data)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        regression, slopes, noise = sums["regression"], self._slopes(), self.as_normal()
        if "coefficients" in free:
            held = None if "intercepts" in free else self.intercepts
            slopes = regression.best_slopes(slopes, held)
        residuals = regression.residuals(slopes, full=noise.has_matrices)
        noise_free = {"means" if name == "intercepts" else name for name in free}
        noise = noise.m_step({"moments": residuals}, noise_free)
        by_column = slopes.reshape(*noise.means.shape, self.n_lags, -1)
        coefficients = by_column.transpose(0, 2, 1, 3)[:, ::-1].copy()
        return self.replace(intercepts=noise.means, coefficients=coefficients, covars=noise.covars)

    def embed(self, data: Dataset) -> Array:
        """The values, and over nearby rows their correlations with the lags and size of change."""
        rows = self._with_history(data)
        if data.n_columns**2 * self.n_lags <= _MOST_PRODUCTS:
            later, earlier = rows[:, -1:, :, None], rows[:, :-1, None, :]
        else:
            later, earlier = rows[:, -1:], rows[:, :-1]
        later, earlier = later - _nearby(later), earlier - _nearby(earlier)
        with np.errstate(all="ignore"):  # A flat stretch has no correlation.
            spread = np.sqrt(_nearby(later**2)) * np.sqrt(_nearby(earlier**2))
            correlations = (_nearby(later * earlier) / spread).reshape(len(rows), -1)
            change = np.log(_nearby(abs(rows[:, -1] - rows[:, -2])))
        features = np.hstack([rows[:, -1], np.clip(correlations, -1, 1), change])
        return np.where(np.isfinite(features), features, np.nan)

    def _predicted(self, history: Array) -> Array:
        """The `(..., K, D)` means that follow `(..., order, D)` histories."""
        lags = history.reshape(*history.shape[:-2], self.coefficients[0, :, 0].size)
        return self.intercepts + np.einsum("kij,...j->...ki", self._slopes(), lags)

    def given(self, history: Array) -> Gaussian:
        """The family of the row after `history`, the last `order` rows with the oldest first."""
        means = self._predicted(self._read_history(history))
        return self.as_normal().replace(means=means, covars=self.covars.copy())

    def _read_history(self, history: Array) -> Array:
        history = checks.as_floats(history, "history")
        shape = (*history.shape[:-2], self.n_lags, self.intercepts.shape[1])
        checks.require_shape(history, "history", shape, "(order, n_features)")
        checks.require_between(history, "history", "free of missing values")
        return history

    def simulate(self, states: Array, history: Array, rng: np.random.Generator) -> Array:
        """`(n_paths, n_steps, D)` rows that follow `history`, along `(n_paths, n_steps)` states."""
        (n_paths, n_steps), order, size = states.shape, self.n_lags, self.intercepts.shape[1]
        states = np.arange(len(self.intercepts)).take(states)  # In range, for the kernel.
        paths = np.empty((n_paths, order + n_steps, size))
        paths[:, :order] = self._read_history(history)
        paths[:, order:] = self.as_normal().sample(states.ravel(), rng).reshape(n_paths, -1, size)
        run_recursion(self._slopes(), states, paths.reshape(n_paths, -1))
        return paths[:, order:]

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        """It starts from rest at the first state's `mean`."""
        history = self.mean()[states[0] if len(states) else 0]
        return self.simulate(states[None], np.tile(history, (self.n_lags, 1)), rng)[0]

    def mean(self) -> Array:
        """Where each state's recursion is at rest: its long-run mean, if it is stable."""
        units = np.sqrt(self.as_normal().variances())
        pull = np.eye(units.shape[1]) - self.coefficients.sum(axis=1)
        inverse = np.linalg.pinv(pull * units[:, None] / units[:, :, None])
        return units * np.einsum("kij,kj->ki", inverse, self.intercepts / units)

    def cdf(self, values: Array) -> Array:
        raise ValueError("Autoregressive emissions depend on history: use given(history).cdf")

    def row_cdf(self, data: Dataset, weights: Array) -> Array:
        from scipy.special import ndtr

        rows = self._with_history(data)
        scales = np.sqrt(self.as_normal().variances())
        return ndtr((rows[:, -1:] - self._predicted(rows[:, :-1])) / scales)

    def z_scores(self, values: Array, rows: Array) -> Array:
        history = values[rows[:, None] + np.arange(-self.n_lags, 0)]
        errors = values[rows, None] - self._predicted(history.astype(np.float64))
        return errors / np.sqrt(self.as_normal().variances())


def _nearby(values: Array) -> Array:
    """The mean over the rows around each, of the values that are not NaN."""
    known, reach = values == values, _NEARBY_ROWS // 2
    padded = np.zeros((2, len(values) + 2 * reach, *values.shape[1:]))
    padded[0, reach:-reach], padded[1, reach:-reach] = np.where(known, values, 0.0), known
    shifted = (padded[:, shift : shift + len(values)] for shift in range(_NEARBY_ROWS))
    total, count = reduce(np.add, shifted)
    return total / np.where(count > 0, count, np.nan)
