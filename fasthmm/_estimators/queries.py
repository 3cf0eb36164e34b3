"""Questions beyond scoring and decoding."""

import copy
from typing import Any

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._estimators.training import Training
from fasthmm._inference import forecast, nbest, residuals, sampling
from fasthmm._inference.filtering import ChunkedFilter
from fasthmm._inference.forecast import LEVELS, Forecast
from fasthmm._inference.stream import Stream
from fasthmm._typing import Array


class Queries(Training):
    def _course(self, X: Any, lengths: Any, covariates: Any) -> ChunkedFilter:
        model = self._model()
        return ChunkedFilter(model, self._observe(model, X, lengths, covariates))

    def _generator(self, random_state: Any) -> np.random.Generator:
        return checks.read_random_state(self.random_state if random_state is None else random_state)

    def filter(self, X: Any, lengths: Any = None, *, covariates: Any = None) -> Array:
        """p(state at t | the rows up to t), as `(T, K)`. No row depends on a later one."""
        course = self._course(X, lengths, covariates)
        filtered = np.empty((course.observed.n_rows, course.model.n_states))
        course.observed.possible(course.whole, engine.filter_states(course.whole, filtered))
        return filtered

    def stream(self, lag: int = 0) -> Stream:
        """A filter for one sequence whose rows arrive over time, on a copy of this model.

        With `lag`, its `smoothed` is the state that many steps ago, given all rows so far.
        """
        lag, frozen = checks.read_count(lag, "lag", 0), copy.deepcopy(self)
        model, n_jobs = frozen._model(), checks.read_n_jobs(self.n_jobs)
        checks.require_result_fits(
            lag, 2 * model.n_states + 40, f"the memory of a stream with lag={lag:,}"
        )
        return Stream(model, frozen._input_schema(), frozen._read_covariates, lag, n_jobs)

    def forecast(
        self,
        X: Any,
        lengths: Any = None,
        *,
        steps: int,
        quantiles: Any = LEVELS,
        covariates: Any = None,
        future_covariates: Any = None,
        n_simulations: int = 10_000,
        random_state: Any = None,
    ) -> Forecast:
        """The states and observations of the `steps` rows that follow the last sequence.

        `quantiles` are the levels to find, or None. `future_covariates` has a row for each step.
        Only autoregressive emissions beyond the first step are simulated; all else is exact.
        """
        steps, levels = checks.read_count(steps, "steps"), forecast.read_levels(quantiles)
        course = self._course(X, lengths, covariates)
        n_simulations = checks.read_count(n_simulations, "n_simulations")
        forecast.require_forecast_fits(course, steps, levels, n_simulations)
        try:
            bounds = np.array([0, steps])
            future = self._read_covariates(future_covariates, bounds, learn=False, continuing=True)
        except ValueError as error:
            raise ValueError(f"future_covariates, one row for each step: {error}") from None
        rng = self._generator(random_state) if course.observed.n_lags else None
        with np.errstate(under="ignore"):
            return forecast.forecast(course, steps, levels, future, n_simulations, rng)

    def sample_posterior(
        self,
        X: Any,
        lengths: Any = None,
        *,
        n_paths: int = 1,
        random_state: Any = None,
        covariates: Any = None,
    ) -> Array:
        """Independent draws of whole paths from p(path | X), as `(n_paths, T)`."""
        n_paths = checks.read_count(n_paths, "n_paths")
        rng = self._generator(random_state)
        with np.errstate(under="ignore"):
            return sampling.sample_paths(self._course(X, lengths, covariates), n_paths, rng)

    def decode_nbest(
        self, X: Any, lengths: Any = None, *, n: int, covariates: Any = None
    ) -> tuple[Array, Array]:
        """log p(X, path) and the `(n, T)` paths, for the n likeliest paths, best first.

        A path runs through all sequences. If fewer than n are possible, fewer are returned.
        """
        n = checks.read_count(n, "n")
        return nbest.best_paths(self._course(X, lengths, covariates), n)

    def pseudo_residuals(
        self, X: Any, lengths: Any = None, *, kind: str = "forecast", covariates: Any = None
    ) -> Array:
        """Φ⁻¹ of each value's distribution function, as `(T, columns)`; NaN where missing.

        The distribution is given the earlier rows ("forecast") or all other rows ("ordinary").
        Under the true model the residuals are standard normal, or nearly so for counts.
        """
        if kind not in residuals.KINDS:
            raise ValueError(f"kind must be 'forecast' or 'ordinary', but is {kind!r}")
        with np.errstate(under="ignore"):
            return residuals.pseudo_residuals(self._course(X, lengths, covariates), kind)
