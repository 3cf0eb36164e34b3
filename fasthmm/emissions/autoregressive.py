"""Real vectors that follow a linear recursion of their own in each state."""

from collections.abc import Set
from dataclasses import dataclass, field
from functools import reduce
from operator import itemgetter
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._data.dataset import row_slices
from fasthmm._docstrings import shared_parameters
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._model.history import count_histories, list_histories
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import load
from fasthmm._typing import Array, Values
from fasthmm.emissions._autoregression import hamilton
from fasthmm.emissions._autoregression.least_squares import LagRegression, after_zeros, regress
from fasthmm.emissions._autoregression.likelihoods import LagLikelihoods
from fasthmm.emissions._normal import covariance_types, floors
from fasthmm.emissions._normal.matrices import solve, whiten, whiteners_and_peaks
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions.gaussian import AroundGaussian, Gaussian, with_closed_form

_INTERCEPTS = Parameter("intercepts", "m", "real")
_MEANS = Parameter("means", "m", "real")
_COEFFICIENTS = Parameter("coefficients", "a", "real")
_NEARBY_ROWS = 15  # Over which `embed` judges the dynamics.
_MOST_PRODUCTS = 32  # Of pairs of columns and lags in `embed`; past it, each column's own lags.


@shared_parameters
@dataclass(eq=False)
class Autoregressive(AroundGaussian):
    """Real vectors that follow a linear recursion of their own in each state.

    In state k, x[t] = `intercepts[k]` + Σ `coefficients[k, i]` @ x[t - 1 - i] + normal noise. The
    first `order` rows of a sequence are conditioned on, and a row with a missing lag has no
    emission.

    With `form="mean"` it is Hamilton's model, in which that recursion, without intercepts, holds
    for x[t] - `means[state at t]`. So each lag is measured from its own state's mean.

    Parameters
    ----------
    order : int, default 1
        The number of earlier rows on which a row depends.
    intercepts : array-like of shape (K, D), optional
        The constant terms. Their letter in `params` is m.
    coefficients : array-like of shape (K, order, D, D), optional
        The matrix of each lag, from the latest row back, with the letter a.
    covars : array-like, optional
        The covariances of the noise, with the letter c. Their shape is
        (K,) if "spherical", (K, D) if "diag", (K, D, D) if "full" and (D, D) if "tied".
    covariance_type : {"spherical", "diag", "full", "tied"}, default "full"
        The form of `covars`: one variance, a variance for each column, a full matrix, or one
        full matrix for all states.
    min_covar
    form : {"intercept", "mean"}, default "intercept"
        Whether the states have `intercepts` or `means`. With means, a row depends on `order` + 1
        states, which may have up to 8,192 combinations.
    means : array-like of shape (K, D), optional
        The level of each state, if `form` is "mean". Their letter is m.

    Examples
    --------
    >>> from fasthmm.emissions import Autoregressive
    >>> X = np.random.default_rng(0).normal(size=2000)
    >>> for t in range(1, 2000):
    ...     X[t] += (0.8 if t // 100 % 2 else -0.5) * X[t - 1]
    >>> model = fasthmm.HMM(2, Autoregressive(order=1), random_state=0).fit(X)
    >>> np.sort(model.emission_.coefficients.ravel()).round(1)
    array([-0.5,  0.8])
    """

    order: int = 1
    intercepts: Values = None
    coefficients: Values = None
    covars: Values = None
    covariance_type: str = "full"
    min_covar: float | None = None
    form: str = field(default="intercept", kw_only=True)
    means: Values = field(default=None, kw_only=True)

    is_recordable = True

    @property
    def n_lags(self) -> int:  # type: ignore[override]
        return checks.read_count(self.order, "order")

    @property
    def n_state_lags(self) -> int:  # type: ignore[override]
        return self.n_lags if self.form == "mean" else 0

    @property
    def _levels(self) -> Any:
        return self.means if self.form == "mean" else self.intercepts

    def parameters(self) -> tuple[Parameter, ...]:
        levels = _MEANS if self.form == "mean" else _INTERCEPTS
        return levels, _COEFFICIENTS, self.as_normal().parameters()[1]

    def _means_and_covars(self) -> tuple[Any, Any]:
        return self._levels, self.covars

    def checked(self, n_states: int) -> Self:
        if self.form not in ("intercept", "mean"):
            raise ValueError(f"form must be 'intercept' or 'mean', but is {self.form!r}")
        own, other = ("means", "intercepts")[:: 1 if self.form == "mean" else -1]
        if getattr(self, other) is not None:
            raise ValueError(f"{other} is set, but with form={self.form!r} the states have {own}")
        if self.n_state_lags:
            count_histories(n_states, self.n_state_lags)
        covars = self.as_normal().replace(means=None).checked(n_states).covars
        family = super(Autoregressive, self.replace(covars=covars)).checked(n_states)
        size, order = family.n_columns() or 0, self.n_lags
        if family._levels is not None:
            meaning = "(n_components, n_features)"
            checks.require_shape(family._levels, own + "_", (n_states, size), meaning)
        if family.coefficients is not None:
            meaning = "(n_components, order, n_features, n_features)"
            shape = (n_states, order, size, size)
            checks.require_shape(family.coefficients, "coefficients_", shape, meaning)
        return family

    def n_columns(self) -> int | None:
        size = self.as_normal().replace(means=None).n_columns()
        shown = (each.shape[-1] for each in (self._levels, self.coefficients) if each is not None)
        return size or next(shown, None)

    def prepare(self, n_states: int, data: Dataset) -> Self:
        width, n_sums = (self.n_lags + 1) * data.n_columns, n_states ** (self.n_state_lags + 1)
        what = f"the moments of {n_sums:,} states and {width:,} lagged columns"
        checks.require_room(n_sums * width**2, what, "Try a lower order.")
        family = with_closed_form(super().prepare(n_states, data), data, fills_gaps=True)
        if self.min_covar or data.n_rows < 2:
            return family
        # A series that wanders has noise far finer than the spacing of a sample of its values.
        stride = floors.sample_stride(data.n_rows - 1)
        later, earlier = data.values[1::stride].astype(np.float64), data.values[:-1:stride]
        return family.replace(_floor=floors.residual_floor(family._floor, later, later - earlier))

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
                is_usable[np.minimum(data.bounds[:-1] + lag, data.bounds[1:]) - 1] = False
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
        shape = (*self._levels.shape, -1)
        return recordable.rearranged(
            self.coefficients, lambda each: each[:, ::-1].swapaxes(1, 2).copy().reshape(shape)
        )

    def _as_coefficients(self, slopes: Array) -> Array:
        """The reverse of `_slopes`."""
        by_column = slopes.reshape(*self._levels.shape, self.n_lags, -1)
        return recordable.rearranged(by_column, lambda each: each.swapaxes(1, 2)[:, ::-1])

    def _with_history(self, data: Dataset) -> Array:
        """Each row after its lags, as `(T, order + 1, D)`; NaN for lags before its sequence."""
        rows = np.arange(data.n_rows)[:, None] + np.arange(-self.n_lags, 1)
        inside = rows >= data.bounds[:-1].repeat(data.lengths)[:, None]
        values = data.values.astype(np.float64, copy=False).take(rows, axis=0, mode="clip")
        values[~inside] = np.nan
        return values

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        noise, size = self.as_normal().initialize(1, data, rng), data.n_columns
        if self.form == "mean":
            pooled = self._with_intercepts(None).initialize(n_states, data, rng)
            means = noise.means.repeat(n_states, axis=0)
            return self.replace(means=means, coefficients=pooled.coefficients, covars=pooled.covars)
        coefficients = np.zeros((1, self.n_lags, size, size))
        family = self.replace(
            intercepts=noise.means, coefficients=coefficients, covars=noise.covars
        )
        rows = self._with_history(data).reshape(data.n_rows, -1)
        rows = rows[~np.isnan(rows).any(axis=1)]
        if len(rows) > 2 * rows.shape[1]:  # Fewer would be fitted all too well.
            moments = Moments.of_rows(rows[None], np.ones((len(rows), 1)))
            sums = {"regression": LagRegression(family._slopes(), moments)}
            family = family.m_step(sums, family.values().keys())
        return family.take_states(np.zeros(n_states, np.int64))

    def _matrices(self) -> Array:
        return covariance_types.as_matrices(self.covars, self.covariance_type, *self._levels.shape)

    def likelihoods(self, data: Dataset) -> Likelihoods:
        intercepts = self.intercepts
        if self.form == "mean":  # As if no state had changed lately, which serves to start a fit.
            intercepts = self._intercepts_after(self._histories(len(self.means)))
        return LagLikelihoods(intercepts, self._slopes(), self._matrices(), data)

    # Hamilton's model is the form with intercepts, for histories or for the series less its means.

    def _with_intercepts(self, intercepts: Array | None) -> "Autoregressive":
        settings = self.covariance_type, self.min_covar
        family = Autoregressive(self.order, intercepts, self.coefficients, self.covars, *settings)
        family._floor = self._floor
        return family

    def _histories(self, count: int) -> Array:
        """All of them, or if `count` is K, those that keep to one state."""
        if count == len(self.means):
            return np.arange(count)[:, None].repeat(self.n_lags + 1, axis=1)
        histories = list_histories(len(self.means), self.n_lags)
        if count != len(histories):  # The sums may have come from a file.
            raise ValueError(f"the sums are for {count} histories, not {len(histories)}")
        return histories

    def _intercepts_after(self, histories: Array) -> Array:
        centres, size = hamilton.centres(histories, self.means, self._slopes()), self.means.shape[1]
        return recordable.rearranged(centres, lambda each: each[:, -size:])

    def of_histories(self) -> "Autoregressive":
        histories = list_histories(len(self.means), self.n_lags)
        family = self._with_intercepts(self._intercepts_after(histories))
        take = itemgetter(histories[:, -1])
        family.coefficients = recordable.rearranged(self.coefficients, take)
        if self.covariance_type != "tied":
            family.covars = recordable.rearranged(self.covars, take)
        return family

    def _about_means(self, regression: LagRegression) -> tuple[Statistics, Array]:
        """The sums of the series less its means, and `hamilton.normal_equations`."""
        histories, slopes = self._histories(len(regression.slopes)), self._slopes()
        moments = regression.under(recordable.rearranged(slopes, itemgetter(histories[:, -1])))
        errors = hamilton.about_means(moments, histories, self.means, slopes)
        whiteners, _ = whiteners_and_peaks(self._matrices())
        sums = {"regression": LagRegression(slopes, errors.pooled(len(slopes)))}
        return sums, hamilton.normal_equations(errors, histories, slopes, whiteners)

    def _m_step_of_means(self, regression: LagRegression, free: Set[str]) -> Self:
        """The best means for the present dynamics, and then the best dynamics for those."""
        family, size = self, self.means.size
        if "means" in free:
            means, unused = recordable.copy(self.means), np.zeros((1, size))
            products = self._about_means(regression)[1][None]
            regress(unused, unused, products, means.reshape(1, 1, size))
            family = self.replace(means=means)
        centred = self._with_intercepts(np.zeros(self.means.shape))
        centred = centred.m_step(family._about_means(regression)[0], free - {"means"})
        return family.replace(coefficients=centred.coefficients, covars=centred.covars)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        if self.form == "mean":
            return self._m_step_of_means(sums["regression"], free)
        regression, slopes, noise = sums["regression"], self._slopes(), self.as_normal()
        if "coefficients" in free:
            held = None if "intercepts" in free else self.intercepts
            slopes = regression.best_slopes(slopes, held)
        residuals = regression.residuals(slopes, full=noise.has_matrices)
        noise_free = {"means" if name == "intercepts" else name for name in free}
        noise = noise.m_step({"moments": residuals}, noise_free)
        coefficients = self._as_coefficients(slopes)
        return self.replace(intercepts=noise.means, coefficients=coefficients, covars=noise.covars)

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        if self.form == "mean":
            centred, products = self._about_means(sums["regression"])
            value, gradient = self._with_intercepts(np.zeros(self.means.shape)).q_function(centred)
            del gradient["intercepts"]
            return value, {"means": products[-1, :-1].reshape(self.means.shape), **gradient}
        regression, slopes, noise = sums["regression"], self._slopes(), self.as_normal()
        residuals, n_lags = regression.residuals(slopes, full=noise.has_matrices), slopes.shape[2]
        value, of_noise = noise.q_function({"moments": residuals})
        products = regression.under(slopes).scatter_about(after_zeros(self.intercepts, n_lags))
        of_slopes = solve(whiten(self._matrices()), products[:, n_lags:, :n_lags])
        return value, {
            "intercepts": of_noise["means"],
            "coefficients": self._as_coefficients(of_slopes),
            "covars": of_noise["covars"],
        }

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
        self._refuse_means()
        lags = history.reshape(*history.shape[:-2], self.coefficients[0, :, 0].size)
        by_lag = np.ascontiguousarray(np.moveaxis(lags, -1, 0))  # Puts the long loop innermost.
        terms = np.einsum("kij,j...->ki...", self._slopes(), by_lag)
        return np.ascontiguousarray(self.intercepts + np.moveaxis(terms, (0, 1), (-2, -1)))

    def _refuse_means(self) -> None:
        if self.form == "mean":
            raise ValueError(
                "with form='mean' a row depends on the earlier states too, and not just on the "
                "earlier rows: use the model's forecast"
            )

    def given(self, history: Array) -> Gaussian:
        """The distribution of the next row in each state.

        Parameters
        ----------
        history : ndarray of shape (order, D)
            The last rows, with the oldest first.

        Returns
        -------
        Gaussian

        Examples
        --------
        >>> from fasthmm.emissions import Autoregressive
        >>> family = Autoregressive(1, [[1.0]], [[[[0.5]]]], [[[1.0]]]).checked(1)
        >>> family.given(np.array([[4.0]])).means
        array([[3.]])
        """
        means = self._predicted(self._read_history(history))
        return self.as_normal().replace(means=means, covars=self.covars.copy())

    def _read_history(self, history: Array) -> Array:
        history = checks.as_floats(history, "history")
        shape = (*history.shape[:-2], self.n_lags, self._levels.shape[1])
        checks.require_shape(history, "history", shape, "(order, n_features)")
        checks.require_between(history, "history", "free of missing values")
        return history

    def simulate(self, states: Array, history: Array, rng: np.random.Generator) -> Array:
        """Draw continuations of a series.

        Parameters
        ----------
        states : ndarray of shape (n_paths, n_steps)
            The state at each step of each continuation.
        history : ndarray of shape (order, D)
            The last rows, with the oldest first.
        rng : numpy.random.Generator
            The source of the noise.

        Returns
        -------
        ndarray of shape (n_paths, n_steps, D)

        Examples
        --------
        >>> from fasthmm.emissions import Autoregressive
        >>> family = Autoregressive(1, [[1.0]], [[[[0.5]]]], [[[1.0]]]).checked(1)
        >>> states = np.zeros((100, 5), int)
        >>> family.simulate(states, np.array([[4.0]]), np.random.default_rng(0)).shape
        (100, 5, 1)
        """
        self._refuse_means()
        (n_paths, n_steps), order, size = states.shape, self.n_lags, self.intercepts.shape[1]
        states = np.arange(len(self.intercepts)).take(states)  # In range, for the kernel.
        paths = np.empty((n_paths, order + n_steps, size))
        paths[:, :order] = self._read_history(history)
        paths[:, order:] = self.as_normal().sample(states.ravel(), rng).reshape(n_paths, -1, size)
        _run_recursion(self._slopes(), states, paths.reshape(n_paths, -1))
        return paths[:, order:]

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        """Draw one series, which starts from rest at the first state's `mean`.

        Parameters
        ----------
        states : ndarray of shape (T,)
            The state of each row.
        rng : numpy.random.Generator
            The source of the noise.

        Returns
        -------
        ndarray of shape (T, D)

        Examples
        --------
        >>> from fasthmm.emissions import Autoregressive
        >>> family = Autoregressive(1, [[1.0]], [[[[0.5]]]], [[[1.0]]]).checked(1)
        >>> family.sample(np.zeros(5, int), np.random.default_rng(0)).shape
        (5, 1)
        """
        if self.form == "mean":
            centred = self._with_intercepts(np.zeros(self.means.shape))
            return centred.sample(states, rng) + self.means.take(states, axis=0)
        history = self.mean()[states[0] if len(states) else 0]
        return self.simulate(states[None], np.tile(history, (self.n_lags, 1)), rng)[0]

    def mean(self) -> Array:
        """Where each state's recursion is at rest: its long-run mean, if it is stable.

        Returns
        -------
        ndarray of shape (K, D)

        Examples
        --------
        >>> from fasthmm.emissions import Autoregressive
        >>> family = Autoregressive(1, [[1.0]], [[[[0.5]]]], [[[1.0]]]).checked(1)
        >>> family.mean()
        array([[2.]])
        """
        if self.form == "mean":
            return self.means.copy()
        units = np.sqrt(self.as_normal().variances())
        restoring = np.eye(units.shape[1]) - self.coefficients.sum(axis=1)
        inverse = np.linalg.pinv(restoring * units[:, None] / units[:, :, None])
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


@kernel
def _run_recursion(slopes: Array, states: Array, paths: Array) -> None:
    """Each row of `paths` is a history and then shocks, flattened. They become the series."""
    _, size, n_lags = slopes.shape
    for path in range(len(paths)):
        for t in range(states.shape[1]):
            for i in range(size):
                value = paths[path, n_lags + t * size + i]
                for j in range(n_lags):
                    value += load(slopes, states[path, t], i, j) * load(paths, path, t * size + j)
                paths[path, n_lags + t * size + i] = value
