"""The base of all estimators, and of users' own emission models.

An estimator holds settings and parameters as plain attributes. Each call reads them afresh into
a `Model`, reads its input into `Observations`, and hands both to the layers below.
"""

from __future__ import annotations

import copy
import logging
import math
import os
import string
import warnings
from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import Tags

from fasthmm import _engine as engine
from fasthmm import _io
from fasthmm._data import Dataset, Schema, checks, read_labels, read_weights
from fasthmm._data.arguments import StateNames, read_transcripts
from fasthmm._data.covariates import Covariates
from fasthmm._data.groups import takes_groups
from fasthmm._data.symbols import with_labels
from fasthmm._docstrings import shared_parameters
from fasthmm._engine import Statistics
from fasthmm._fit.constrained import ConstrainedFit
from fasthmm._fit.constraints import Constraints
from fasthmm._fit.fit import Fit
from fasthmm._fit.monitor import ConvergenceMonitor
from fasthmm._fit.online import PRESET_ROWS, Running
from fasthmm._fit.record import LastFit
from fasthmm._fit.unseen import rules_out
from fasthmm._hmmlearn import hooks
from fasthmm._hmmlearn.emission import Opaque
from fasthmm._hmmlearn.state import adopt, is_hmmlearns
from fasthmm._hmmlearn.steps import Steps
from fasthmm._inference import decoding, forecast, nbest, residuals, sampling, summary
from fasthmm._inference.decoding import DECODER_ALGORITHMS
from fasthmm._inference.filtering import ChunkedFilter
from fasthmm._inference.forecast import LEVELS, Forecast
from fasthmm._inference.stream import Stream
from fasthmm._inference.uncertainty import assess
from fasthmm._inference.uncertainty.result import Uncertainty, View
from fasthmm._model.chain import Start, Transitions
from fasthmm._model.emission import Emission
from fasthmm._model.labels import ending_in_last
from fasthmm._model.memo import checked_once
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations, add_up, is_bag, read_data, refuse_bag
from fasthmm._model.part import Part
from fasthmm._model.transcribed import Transcribed
from fasthmm._typing import Array, ArrayAttribute, ArrayLike, Data, Seed
from fasthmm._variational.dirichlet import Dirichlet, DirichletStart, DirichletTransitions
from fasthmm.emissions.categorical import Categorical
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.start import FreeStart, StationaryStart

__all__ = [
    "DECODER_ALGORITHMS",
    "BaseHMM",
    "ConvergenceMonitor",
    "SpareStateWarning",
    "UncertaintyWarning",
    "VariationalBaseHMM",
]

_N_ITER, _TOL = 1000, 1e-4
_MONITORED = ("tol", "n_iter", "verbose")
_log = logging.getLogger("fasthmm")

ConvergenceMonitor.__module__ = __name__


class SpareStateWarning(UserWarning):
    """A fit found that its data supports fewer states than `n_components`.

    Examples
    --------
    >>> import warnings
    >>> import fasthmm
    >>> with warnings.catch_warnings(action="ignore", category=fasthmm.SpareStateWarning):
    ...     model = fasthmm.CategoricalHMM(5, random_state=0).fit([0, 1, 2] * 200)
    """


class UncertaintyWarning(UserWarning):
    """A model lacks standard errors, since it is not at a maximum or is not identified.

    Examples
    --------
    >>> import warnings
    >>> import fasthmm
    >>> model = fasthmm.PoissonHMM(1).fit([3, 5, 4, 2])
    >>> with warnings.catch_warnings(action="ignore", category=fasthmm.UncertaintyWarning):
    ...     model.uncertainty([30, 50, 40, 20]).at_maximum
    False
    """


@shared_parameters
class BaseHMM(BaseEstimator):
    """A hidden Markov model whose emissions a subclass supplies, through hmmlearn's hooks.

    Every estimator has these settings, attributes and methods.

    Parameters
    ----------
    n_components, startprob_prior, transmat_prior, algorithm, random_state, n_iter, tol
    verbose, params, init_params, implementation, n_init, stationary, fixed, tied, n_jobs

    Attributes
    ----------
    startprob_ : ndarray of shape (K,)
        The distribution of the first state. Its letter is "s".
    transmat_ : ndarray or sparse array of shape (K, K)
        The probability of going from the row's state to the column's. Its letter is "t".
    n_features_in_ : int
        The number of columns that the model takes, D.
    feature_names_in_ : ndarray of shape (D,)
        The column names of a frame that was fitted.
    state_names_ : ndarray of shape (K,)
        The names of the states, if a fit had names in `states` or you assigned them.
    monitor_ : ConvergenceMonitor
        The record of the last fit's iterations.

    Notes
    -----
    A fit sets the parameters, and you may assign them yourself. An emission parameter may be a
    frame, or a list of frames or pandas rows, whose columns are matched by name with
    `feature_names_in_` or `symbols_`.

    Examples
    --------
    >>> import numpy as np
    >>> from fasthmm.base import BaseHMM
    >>> class Waits(BaseHMM):
    ...     def _compute_log_likelihood(self, X):
    ...         return np.log(self.rates_) - X * self.rates_
    >>> model = Waits(2)
    >>> model.startprob_, model.transmat_ = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
    >>> model.rates_ = np.array([10, 0.1])
    >>> model.predict([0.1, 0.05, 12, 7])
    array([0, 0, 1, 1])
    """

    n_components: int
    startprob_prior: ArrayLike | None
    transmat_prior: ArrayLike | None
    algorithm: str
    random_state: Seed
    n_iter: int
    tol: float
    verbose: bool
    params: str
    init_params: str
    implementation: str
    n_init: int | None = None
    stationary: bool = False
    fixed: Mapping[str, ArrayLike] | None = None
    tied: Mapping[str, bool | ArrayLike] | None = None
    n_jobs: int | None = None

    startprob_: ArrayAttribute
    transmat_: ArrayAttribute
    state_names_: ArrayAttribute

    _is_variational = False
    _max_jump: int | None = None  # Set by `left_to_right`, like the next.
    _must_end = False
    _last_fit = LastFit()
    _monitored: dict[str, Any]  # The estimator's settings when the monitor last followed them.
    _hooked_steps: Steps | None = None  # Set while a fit with hooks runs.

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        algorithm: str = "viterbi",
        random_state: Seed = None,
        n_iter: int = _N_ITER,
        tol: float = _TOL,
        verbose: bool = False,
        params: str = string.ascii_letters,
        init_params: str = string.ascii_letters,
        implementation: str = "log",
        *,
        n_init: int | None = None,
        stationary: bool = False,
        fixed: Mapping[str, ArrayLike] | None = None,
        tied: Mapping[str, bool | ArrayLike] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    # Fitting.

    @shared_parameters
    @takes_groups()
    def fit(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        transcripts: Data | None = None,
        sample_weight: ArrayLike | None = None,
        covariates: Data | None = None,
    ) -> Self:
        """Estimate the parameters in `params` by EM, after initialising those in `init_params`.

        Parameters that are unset are always initialised. `X` may also be a Dask bag of sequences.
        An error leaves the model as it was, and Ctrl-C leaves the best model so far.

        Parameters
        ----------
        X, lengths, groups, states, transcripts, sample_weight, covariates

        Returns
        -------
        self
            The fitted estimator.

        Warns
        -----
        ConvergenceWarning
            If EM has not converged after `n_iter` iterations.
        SpareStateWarning
            If the data supports fewer states than `n_components`.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.means_.round(1)
        array([[0.],
               [5.]])
        """
        with np.errstate(under="ignore"):
            fit, observed = self._prepare(
                X, lengths, covariates, states, sample_weight, transcripts
            )
            monitor, before = fit.monitor, dict(vars(self))
            record = monitor.history.copy(), monitor.iter, monitor._solved
            try:
                monitor._reset()
                self._keep(fit, fit.run(), observed)
                _warn_of(fit)  # A warning filter may make an error of this too.
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and fit.best is not None:
                    self._keep(fit, fit.best, observed)
                else:
                    self.__dict__ = before
                    monitor.history, monitor.iter, monitor._solved = record
                raise
        return self

    @shared_parameters
    @takes_groups()
    def partial_fit(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        transcripts: Data | None = None,
        sample_weight: ArrayLike | None = None,
        covariates: Data | None = None,
    ) -> Self:
        """Learn from one more batch of sequences, by a step of online EM.

        While any parameter is unset, this is `fit`. Otherwise it goes on from the parameters as
        they are, whatever `init_params` says. An error leaves the model as it was.

        Parameters
        ----------
        X, lengths, groups, states, transcripts, sample_weight
        covariates : None
            Online EM refuses covariates.

        Returns
        -------
        self
            The updated estimator.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.partial_fit([5.0, 5.1, 0.1, 0.0]).predict([0.0, 5.0])
        array([0, 1])
        """
        refuse_bag(X)
        if covariates is not None:
            raise ValueError(
                "partial_fit takes no covariates: their M-step needs every row, not just sums"
            )
        self._hooks().refuse_online()
        if self._unchecked_model().unset():
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                warnings.simplefilter("ignore", SpareStateWarning)  # Later batches may need it.
                self.fit(
                    X, lengths, states=states, transcripts=transcripts, sample_weight=sample_weight
                )
            self._open_unseen()
        else:
            with np.errstate(under="ignore"):
                self._step_online(X, lengths, states, sample_weight, transcripts)
        return self

    @property
    def monitor_(self) -> ConvergenceMonitor:
        """The record of the last fit. Its settings follow changes to the estimator's."""
        settings = {name: getattr(self, name) for name in _MONITORED}
        if "_monitor" not in self.__dict__:
            self.monitor_ = ConvergenceMonitor(**settings)
        for name, value in settings.items():
            if value != self._monitored[name]:
                setattr(self._monitor, name, value)
        self._monitored = settings
        return self._monitor

    @monitor_.setter
    def monitor_(self, monitor: ConvergenceMonitor) -> None:
        self._monitor = monitor
        self._monitored = {name: getattr(self, name) for name in _MONITORED}

    @property
    def n_features_in_(self) -> int:
        """The number of columns that the model takes."""
        if "n_features_in_" in vars(self):
            return vars(self)["n_features_in_"]
        with suppress(ValueError):
            if width := self._plain_model().emission.n_columns():
                return width
        raise AttributeError("n_features_in_ exists only once the parameters do")

    @n_features_in_.setter
    def n_features_in_(self, width: int) -> None:  # For a subclass that calls `validate_data`.
        self.__dict__["n_features_in_"] = width

    @property
    def feature_names_in_(self) -> Array:
        """The column names of the frame that was fitted."""
        if (columns := self._last_fit.schema.columns) is None:
            raise AttributeError("feature_names_in_ exists only after a fit on named columns")
        return np.array(columns, object)

    # Likelihoods and states.

    @shared_parameters
    @takes_groups()
    def score(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        transcripts: Data | None = None,
        covariates: Data | None = None,
    ) -> float:
        """Compute the log-likelihood of all sequences together. `X` may also be a Dask bag.

        Parameters
        ----------
        X, lengths, groups, states, transcripts, covariates

        Returns
        -------
        float
            log p(X), which is -inf if a sequence is impossible.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.score([0.0, 0.1]) > model.score([0.0, 2.5])
        True
        """
        if is_bag(X):
            from fasthmm import _distributed as distributed

            return distributed.score(self, X, lengths, states, transcripts, covariates)
        return add_up(self._scores(X, lengths, covariates, states, transcripts))

    @shared_parameters
    @takes_groups()
    def score_sequences(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        transcripts: Data | None = None,
        covariates: Data | None = None,
    ) -> Array:
        """Compute the log-likelihood of each sequence.

        Parameters
        ----------
        X, lengths, groups, states, transcripts, covariates

        Returns
        -------
        ndarray of shape (n_sequences,)
            The log-likelihoods, with -inf for an impossible sequence.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.score_sequences(X, lengths=[3, 5]).shape
        (2,)
        """
        return self._scores(X, lengths, covariates, states, transcripts)

    @shared_parameters
    @takes_groups(None, 0)
    def score_samples(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        transcripts: Data | None = None,
        covariates: Data | None = None,
        out: Array | None = None,
    ) -> tuple[float, Array]:
        """Compute the log-likelihood and the posteriors of the states in one call.

        Parameters
        ----------
        X, lengths, groups, states, transcripts, covariates, out

        Returns
        -------
        log_likelihood : float
            As from `score`.
        posteriors : ndarray of shape (T, K)
            As from `predict_proba`.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> log_likelihood, posteriors = model.score_samples(X)
        >>> posteriors.shape
        (8, 2)
        """
        model = self._model()
        return decoding.smooth(
            model, self._observe(model, X, lengths, covariates, states, transcripts), out
        )

    @shared_parameters
    @takes_groups(0)
    def predict_proba(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        transcripts: Data | None = None,
        covariates: Data | None = None,
        out: Array | None = None,
    ) -> Array:
        """Compute the probability of each state at each row, given the whole sequence.

        Each row depends on later rows too. A backtest needs `filter`, which does not look ahead.

        Parameters
        ----------
        X, lengths, groups, states, transcripts, covariates, out

        Returns
        -------
        ndarray of shape (T, K)
            The smoothed probabilities, in `out` if that is given.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.predict_proba([0.0, 5.0]).round(2)
        array([[1., 0.],
               [0., 1.]])
        """
        return self.score_samples(
            X, lengths, states=states, transcripts=transcripts, covariates=covariates, out=out
        )[1]

    @shared_parameters
    @takes_groups(None, 0)
    def decode(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        algorithm: str | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        transcripts: Data | None = None,
        covariates: Data | None = None,
        out: Array | None = None,
    ) -> tuple[float, Array]:
        """Find a path of states, and its joint log-probability with the data.

        Parameters
        ----------
        X, lengths, groups
        algorithm : {"viterbi", "map"}, optional
            By default the estimator's. "viterbi" finds the likeliest path. "map" takes the
            likeliest state of each row, which may join into an impossible path.
        states, transcripts, covariates, out

        Returns
        -------
        log_prob : float
            log p(X, path).
        path : ndarray of shape (T,)
            The states, in `out` if that is given, which may be any integer array.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> log_prob, path = model.decode(X)
        >>> path
        array([0, 0, 0, 0, 1, 1, 1, 1])
        """
        model, algorithm = self._model(), algorithm or self.algorithm
        observed = self._observe(model, X, lengths, covariates, states, transcripts)
        return decoding.decode(model, observed, algorithm, out, scored=True)

    @shared_parameters
    @takes_groups(0)
    def predict(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        transcripts: Data | None = None,
        covariates: Data | None = None,
        out: Array | None = None,
    ) -> Array:
        """Find a path of states, by the estimator's `algorithm`.

        Each state depends on later rows too. A backtest needs `filter`, which does not look ahead.

        Parameters
        ----------
        X, lengths, groups, states, transcripts, covariates, out

        Returns
        -------
        ndarray of shape (T,)
            The states, in `out` if that is given, which may be any integer array. If `X` is a
            Dask bag, the result is a lazy bag of paths.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.predict(X)
        array([0, 0, 0, 0, 1, 1, 1, 1])
        """
        if is_bag(X):
            from fasthmm import _distributed as distributed

            return distributed.predict(self, X, lengths, states, transcripts, covariates, out)
        model = self._model()
        observed = self._observe(model, X, lengths, covariates, states, transcripts)
        return decoding.decode(model, observed, self.algorithm, out, scored=False)[1]

    @shared_parameters
    @takes_groups(None, 1)
    def decode_nbest(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        n: int,
        states: Data | None = None,
        covariates: Data | None = None,
    ) -> tuple[Array, Array]:
        """Find the n likeliest paths, best first. A path runs through all sequences.

        Parameters
        ----------
        X, lengths, groups
        n : int
            How many paths to find. If fewer are possible, fewer are returned.
        states, covariates

        Returns
        -------
        log_probs : ndarray of shape (n,)
            log p(X, path) for each path.
        paths : ndarray of shape (n, T)
            The states.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> log_probs, paths = model.decode_nbest(X, n=2)
        >>> paths[0]
        array([0, 0, 0, 0, 1, 1, 1, 1])
        """
        n = checks.read_count(n, "n")
        return nbest.best_paths(self._chunked(X, lengths, covariates, states), n)

    @shared_parameters
    @takes_groups(1)
    def sample_posterior(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        n_paths: int = 1,
        random_state: Seed = None,
        states: Data | None = None,
        covariates: Data | None = None,
    ) -> Array:
        """Draw whole paths from p(path | X), independently of each other.

        Parameters
        ----------
        X, lengths, groups
        n_paths : int
            How many paths to draw.
        random_state, states, covariates

        Returns
        -------
        ndarray of shape (n_paths, T)
            The states.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.sample_posterior(X, n_paths=3, random_state=0).shape
        (3, 8)
        """
        n_paths = checks.read_count(n_paths, "n_paths")
        rng = self._generator(random_state)
        with np.errstate(under="ignore"):
            return sampling.sample_paths(
                self._chunked(X, lengths, covariates, states), n_paths, rng
            )

    @shared_parameters
    @takes_groups(0)
    def filter(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        covariates: Data | None = None,
    ) -> Array:
        """Compute the probability of each state at each row, given no later row.

        Parameters
        ----------
        X, lengths, groups, states, covariates

        Returns
        -------
        ndarray of shape (T, K)
            p(state at t | the rows up to t).

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.filter(X)[-1].round(2)
        array([0., 1.])
        """
        chunked = self._chunked(X, lengths, covariates, states)
        filtered = np.empty((chunked.observed.n_rows, chunked.n_visible))
        chunked.observed.possible(chunked.whole, engine.filter_states(chunked.whole, filtered))
        return filtered

    @shared_parameters
    @takes_groups(0)
    def log_emission(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        covariates: Data | None = None,
    ) -> Array:
        """Compute the log-density of each row in each state, as the array functions take it.

        Parameters
        ----------
        X, lengths, groups, covariates

        Returns
        -------
        ndarray of shape (T, K)
            log p(row | state). It is zero for a row that is missing or just conditioned on.

        Examples
        --------
        >>> import fasthmm
        >>> model = fasthmm.PoissonHMM(2, random_state=0).fit([1, 0, 2, 1, 21, 19, 22, 18])
        >>> model.log_emission([0]).round(1)
        array([[ -1., -20.]])
        """
        model = self._model()
        if model.emission.n_state_lags:
            raise ValueError(
                "with form='mean' a row's density depends on earlier states too, so it has no "
                "table by state"
            )
        data = self._observe(model, X, lengths, covariates, goes_on=True).data
        likelihoods = model.emission.likelihoods(data)
        return engine.log_densities(likelihoods, model.n_states, data.bounds, 0, data.n_rows)

    def stream(self, lag: int = 0) -> Stream:
        """Start a filter for one sequence whose rows arrive over time, on a copy of this model.

        Parameters
        ----------
        lag : int
            The stream's `smoothed` is about the state this many rows ago, given all rows so far.

        Returns
        -------
        Stream
            A filter that has seen no row yet.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.stream().update(0.1).round(2)
        array([1., 0.])
        """
        lag, frozen = checks.read_count(lag, "lag", 0), copy.deepcopy(self)
        model, n_jobs = frozen._model(), checks.read_n_jobs(self.n_jobs)
        checks.require_result_fits(
            lag, 2 * model.n_states + 40, f"the memory of a stream with lag={lag:,}"
        )
        return Stream(model, frozen._input_schema(), frozen._read_covariates, lag, n_jobs)

    # Forecasts, residuals and simulation.

    @shared_parameters
    @takes_groups()
    def forecast(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        steps: int,
        quantiles: ArrayLike | None = LEVELS,
        states: Data | None = None,
        covariates: Data | None = None,
        future_covariates: Data | None = None,
        n_simulations: int = 10_000,
        random_state: Seed = None,
    ) -> Forecast:
        """Predict the states and observations of the rows that follow the last sequence.

        Only autoregressive emissions beyond the first step are simulated. All else is exact.

        Parameters
        ----------
        X, lengths, groups
        steps : int
            How many rows to predict.
        quantiles : array-like of float or None
            The levels of the quantiles to find.
        states, covariates
        future_covariates : array-like of shape (steps, C), optional
            The covariates of the predicted rows, for a model that has covariates.
        n_simulations : int
            How many continuations to simulate, where that is needed.
        random_state

        Returns
        -------
        Forecast
            The distribution of the state and of the observation at each step.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.forecast(X, steps=2).mean.round(1)
        array([[5.],
               [5.]])
        """
        steps, levels = checks.read_count(steps, "steps"), forecast.read_levels(quantiles)
        chunked = self._chunked(X, lengths, covariates, states, goes_on=True)
        n_simulations = checks.read_count(n_simulations, "n_simulations")
        model, data, past = chunked.model, chunked.observed.data, chunked.observed.covariates
        forecast.require_forecast_fits(model, data, steps, levels, n_simulations)
        read = partial(self._read_covariates, self._model())
        future = forecast.read_future(read, future_covariates, steps, past)
        rng = self._generator(random_state) if model.emission.n_lags else None
        with np.errstate(under="ignore"):
            last = forecast.last_filter(chunked)
            return forecast.forecast(model, data, last, steps, levels, future, n_simulations, rng)

    @shared_parameters
    @takes_groups(0, 0, 0, 0)
    def one_step_forecasts(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        quantiles: ArrayLike | None = None,
        states: Data | None = None,
        covariates: Data | None = None,
    ) -> Forecast:
        """Predict each row from the earlier rows of its sequence, in one pass, for a backtest.

        Parameters
        ----------
        X, lengths, groups
        quantiles : array-like of float, optional
            The levels of the quantiles to find. They take far longer than the rest.
        states, covariates

        Returns
        -------
        Forecast
            The distribution of the state and of the observation at each of the T rows. Means and
            quantiles are NaN where an autoregression lacks one of its lags.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.one_step_forecasts(X).mean[-2:].round(1)
        array([[5.],
               [5.]])
        """
        levels = forecast.read_levels(quantiles)
        chunked = self._chunked(X, lengths, covariates, states, goes_on=True)
        chunked.model.transitions.require_probabilities("one_step_forecasts")
        data = chunked.observed.data
        forecast.require_forecast_fits(chunked.model, data, data.n_rows, levels, 0)
        with np.errstate(under="ignore"):
            return forecast.one_step_forecasts(chunked, levels)

    @shared_parameters
    @takes_groups(0)
    def pseudo_residuals(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        kind: str = "forecast",
        states: Data | None = None,
        covariates: Data | None = None,
    ) -> Array:
        """Compute Φ⁻¹ of each value's distribution function, to check the model's fit.

        Under the true model the residuals are standard normal, or nearly so for counts.

        Parameters
        ----------
        X, lengths, groups
        kind : {"forecast", "ordinary"}
            Whether a row's distribution is given the earlier rows, or all other rows.
        states, covariates

        Returns
        -------
        ndarray of shape (T, D)
            The residuals, with NaN where a value is missing.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.pseudo_residuals(X).shape
        (8, 1)
        """
        if kind not in residuals.KINDS:
            raise ValueError(f"kind must be 'forecast' or 'ordinary', but is {kind!r}")
        with np.errstate(under="ignore"):
            chunked = self._chunked(X, lengths, covariates, states)
            chunked.model.transitions.require_probabilities("pseudo_residuals")
            return residuals.pseudo_residuals(chunked, kind)

    @shared_parameters
    def sample(
        self,
        n_samples: int = 1,
        random_state: Seed = None,
        currstate: int | None = None,
        *,
        lengths: ArrayLike | None = None,
        covariates: Data | None = None,
    ) -> tuple[Array, Array]:
        """Draw one sequence and its states, or several that are stacked.

        Parameters
        ----------
        n_samples : int
            The number of rows, T.
        random_state
        currstate : int, optional
            The first state. By default it is drawn from `startprob_`.
        lengths : array-like of int, optional
            The number of rows in each sequence. Their sum takes the place of `n_samples`.
        covariates

        Returns
        -------
        X : ndarray of shape (T, D)
            The observations.
        states : ndarray of shape (T,)
            The states that emitted them.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> rows, states = model.sample(100, random_state=0)
        >>> rows.shape, states.shape
        ((100, 1), (100,))
        """
        model, n_rows = self._model(), checks.read_count(n_samples, "n_samples", 0)
        if currstate is not None and checks.read_count(currstate, "currstate", 0) >= model.n_states:
            raise ValueError(f"currstate must be below {model.n_states}, but is {currstate}")
        rng = self._generator(random_state)
        bounds = np.array([0, n_rows]) if lengths is None else sampling.read_bounds(lengths, n_rows)
        table = self._read_covariates(model, covariates, bounds) if bounds[-1] else None
        rows, states = sampling.sample(model, bounds, currstate, table, self._must_end, rng)
        return with_labels(rows, self._input_schema().symbols), states

    def get_stationary_distribution(self) -> Array:
        """Compute the long-run share of time in each state.

        Returns
        -------
        ndarray of shape (K,)
            The stationary distribution. Where there are several, `startprob_` decides.

        Examples
        --------
        >>> import fasthmm
        >>> model = fasthmm.GaussianHMM(2)
        >>> model.transmat_ = [[0.9, 0.1], [0.3, 0.7]]
        >>> model.get_stationary_distribution()
        array([0.75, 0.25])
        """
        return self._long_run_shares(None)

    # Comparing, describing and saving.

    def n_parameters(self) -> int:
        """Count the numbers that a fit chooses.

        Returns
        -------
        int
            The free scalars of the parameters in `params`, less the zeros that were preset and
            what is fixed. Tied values count once.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.n_parameters()
        7
        """
        if (count := self._hooks().n_parameters()) is not None:
            return count
        model = self._with_constraints(self._model())
        return sum(self._last_fit.count_free(model, self._named(model, "params")).values())

    @shared_parameters
    @takes_groups()
    def aic(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        transcripts: Data | None = None,
        covariates: Data | None = None,
    ) -> float:
        """Compute Akaike's information criterion. Lower is better.

        Parameters
        ----------
        X, lengths, groups, states, transcripts, covariates

        Returns
        -------
        float
            2 P - 2 log p(X), where P is `n_parameters()`.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.aic(X) < fasthmm.GaussianHMM(1).fit(X).aic(X)
        True
        """
        return 2 * self.n_parameters() - 2 * self.score(
            X, lengths, states=states, transcripts=transcripts, covariates=covariates
        )

    @shared_parameters
    @takes_groups()
    def bic(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        states: Data | None = None,
        transcripts: Data | None = None,
        covariates: Data | None = None,
    ) -> float:
        """Compute the Bayesian information criterion. Lower is better.

        Parameters
        ----------
        X, lengths, groups, states, transcripts, covariates

        Returns
        -------
        float
            P log n - 2 log p(X), where P is `n_parameters()`, and n counts the rows that have a
            value and are not just conditioned on.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> model.bic(X) < fasthmm.GaussianHMM(1).fit(X).bic(X)
        True
        """
        model = self._model()
        observed = self._observe(model, X, lengths, covariates, states, transcripts)
        n_rows = observed.count_modelled_rows(model.emission.n_lags)
        penalty = self.n_parameters() * math.log(max(n_rows, 1))
        return penalty - 2 * self.score(
            X, lengths, states=states, transcripts=transcripts, covariates=covariates
        )

    @shared_parameters
    @takes_groups()
    def uncertainty(
        self,
        X: Data,
        lengths: ArrayLike | None = None,
        *,
        groups: Data | str | None = None,
        method: str = "hessian",
        states: Data | None = None,
        transcripts: Data | None = None,
        sample_weight: ArrayLike | None = None,
        covariates: Data | None = None,
        n_replicates: int = 1000,
        random_state: Seed = None,
    ) -> Uncertainty:
        """Find the standard errors and confidence intervals of the parameters in `params`.

        Pass the data as it went to `fit`. The method "hessian" also takes a Dask bag.

        Parameters
        ----------
        X, lengths, groups
        method : {"hessian", "sandwich", "bootstrap"}
            The observed information; an estimate that is robust to a wrong model; or the spread of
            fits to data that is drawn from the model.
        states, transcripts, sample_weight, covariates
        n_replicates : int
            How many data sets the bootstrap draws.
        random_state

        Returns
        -------
        Uncertainty
            The errors, the intervals, and those of any function of the model.

        Warns
        -----
        UncertaintyWarning
            If the model is not at a maximum for this data, or the data does not identify it.

        Examples
        --------
        >>> import fasthmm
        >>> X = [1, 0, 2, 1, 21, 19, 22, 18] * 5
        >>> model = fasthmm.PoissonHMM(2, random_state=0).fit(X)
        >>> model.uncertainty(X).standard_errors["lambdas"].round(2)
        array([[0.22],
               [1.  ]])
        """
        if not isinstance(method, str) or method not in assess.METHODS:
            raise ValueError(f"method must be one of {assess.METHODS}, but is {method!r}")
        n_replicates = checks.read_count(n_replicates, "n_replicates", 2)
        self._require_declared("uncertainty")
        if is_bag(X) and method != "hessian":
            raise ValueError(f"the method {method!r} takes no Dask bag, but 'hessian' does")
        if transcripts is not None and method != "hessian":
            raise ValueError(
                f"the method {method!r} takes no transcripts, which it could neither cut nor draw. "
                "Use method='hessian'"
            )
        if self._must_end and method == "bootstrap":
            raise ValueError(
                "the bootstrap keeps the lengths of sequences, which with must_end=True tell of "
                "the transitions. Use method='hessian' or 'sandwich'"
            )
        model, twin = self._model(), copy.copy(self)
        twin.init_params = ""
        rng = self._generator(random_state) if method == "bootstrap" else None
        with np.errstate(under="ignore"):
            fit, observed = twin._plain_fit(
                X, lengths, covariates, states, sample_weight, transcripts
            )
            if fit.template.unset():
                raise ValueError("covariates were given, but this model was fitted without them")
            if observed.names is not None:
                raise ValueError("states were given by name, but the model has no state_names_")
            labels = partial(assess.last_axes, fit.template, observed.data.schema)
            view = View(twin._with_model, self._attribute_places(model), labels)
            unseen = self._last_fit.unseen(model.values())
            result = assess.assess(model, fit, unseen, method, n_replicates, rng, view)
        for problem in result.problems:
            warnings.warn(problem, UncertaintyWarning, stacklevel=3)
        return result

    def summary(self) -> str:
        """Describe the model in words and small tables.

        Returns
        -------
        str
            How the fit ended, its number of rows, AIC and BIC, each state's expected dwell time and
            stationary share, and the parameters.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> print(model.summary().splitlines()[0])
        GaussianHMM with 2 states and 7 free parameters
        """
        model = self._model()
        size = summary.counted(model.n_states, "state")
        n_free = None
        with suppress(NotImplementedError):  # A subclass need not count its own parameters.
            size += " and " + summary.counted(n_free := self.n_parameters(), "free parameter")
        objective = "lower bound" if self._is_variational else "log-likelihood"
        values, running = model.values(), self._last_fit.running
        edited = self._last_fit.edited(values)
        n_batches = 0 if running is None else running.n_batches - 1
        fit = summary.describe_fit(self.monitor_, objective, n_batches, edited)
        if self.monitor_.history and not (n_batches or edited):
            n_free = None if self._is_variational else n_free
            fit += summary.describe_data(self._last_fit, self.monitor_, n_free)
        names, unseen = getattr(self, "covariate_names_", None), self._last_fit.unseen(values)
        is_fitted = running is not None and {"transmat", "transition_coefs"}.isdisjoint(edited)
        states = self._state_names(model.n_states).checked() or range(model.n_states)
        sections = [
            f"{type(self).__name__} with {size}\n{fit}",
            *summary.describe_transitions(model, states, names, is_fitted, unseen.get("transmat")),
            *summary.describe_emission(model.emission, self._input_schema()),
        ]
        return summary.join(sections, states)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model to one file, which `fasthmm.load` reads.

        Parameters
        ----------
        path : str or path-like
            The file to write. A failure changes no file.

        Examples
        --------
        >>> import fasthmm
        >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
        >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save(f"{folder}/model.hmm")
        ...     fasthmm.load(f"{folder}/model.hmm").score(X) == model.score(X)
        True
        """
        _io.save(self, path)

    # scikit-learn's protocol.

    def _keep_settings(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()` unchanged, as scikit-learn requires."""
        for name, value in arguments.items():
            if name not in ("self", "__class__"):
                setattr(self, name, value)

    @classmethod
    @lru_cache(maxsize=64)
    def _get_param_names(cls) -> list[str]:
        return super()._get_param_names()  # Reading the signature is most of the cost of a clone.

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        if self._max_jump is not None:
            clone._max_jump = self._max_jump
        if self._must_end:
            clone._must_end = True
        return clone

    def __sklearn_is_fitted__(self) -> bool:
        try:
            return not self._unchecked_model().structured().unset()
        except ValueError:  # Settings that make no model, which a notebook must still show.
            return False

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        if is_hmmlearns(state):
            adopt(self, state)
        else:
            super().__setstate__(state)

    # From attributes to a model and back. Subclasses override the first few.

    def _emission(self) -> Emission:
        """The family with this estimator's settings and parameters, unchecked."""
        return Opaque(self._last_fit.width)

    def _start(self) -> Start:
        if self.stationary not in (False, True):
            raise ValueError(f"stationary must be True or False, but is {self.stationary!r}")
        if self.stationary and self._max_jump is not None:
            raise ValueError(
                "stationary=True does not suit a left-to-right model, which would start in its "
                "last state and stay there"
            )
        if self.stationary:
            return StationaryStart(self.startprob_prior)
        startprob = getattr(self, "startprob_", None)
        return FreeStart(startprob, self.startprob_prior, self._max_jump is not None)

    def _transitions(self) -> Transitions:
        return Constant(getattr(self, "transmat_", None)).under(self.transmat_prior, self._max_jump)

    def _starting_model(self) -> Model:
        """The unchecked model that a fit starts from, with None for what it is to initialise."""
        return self._blanked(self._unchecked_model())

    def _named(self, model: Model | Part, setting: str) -> Set[str]:
        """The parameters that the letters of `params` or `init_params` stand for."""
        letters = getattr(self, setting)
        if type(letters) is not str and not (
            isinstance(letters, Collection) and all(len(str(each)) == 1 for each in letters)
        ):
            raise ValueError(f"{setting} must be a string of letters, but is {letters!r}")
        return {parameter.name for parameter in model.parameters() if parameter.letter in letters}

    def _read_covariates(
        self,
        model: Model,
        covariates: Any,
        rows: Dataset | Array,
        *,
        learn: bool = False,
        after: Covariates | None = None,
    ) -> Covariates | None:
        """What `model` uses of them, for a fit if `learn`.

        `rows` is the data, or the bounds of rows that have none. They may continue those `after`.
        """
        if covariates is not None:
            raise ValueError(f"{type(self).__name__} takes no covariates; fasthmm.HMM does")
        return None

    def _store(self, model: Model) -> None:
        self._store_start(model)
        for name, value in (model.transitions.attributes() | model.emission.attributes()).items():
            setattr(self, name + "_", value)

    def _with_model(self, model: Model) -> Self:
        """A copy that has the parameters of `model`."""
        twin = copy.copy(self)
        twin._store(model)
        return twin

    def _attribute_places(self, model: Model) -> dict[str, Array]:
        """For an attribute that is not as its parameter is stored: each element's entry, or -1."""
        return {}

    def _require_declared(self, feature: str) -> None:
        """Refuse what needs a likelihood whose parameters are all declared."""
        if self._is_variational:
            raise ValueError(
                f"{feature} is for maximum-likelihood models, but {type(self).__name__} finds a "
                "posterior distribution. See its attributes that end in _prior_ and _posterior_"
            )
        if self._hooks().take_part_in_fits():
            raise ValueError(
                f"{feature} cannot see the parameters behind the hooks of {type(self).__name__}. "
                "Write its emissions as a fasthmm.emissions.CustomEmission"
            )

    def _store_start(self, model: Model) -> None:
        for name, value in model.start.attributes_with(model.transitions).items():
            setattr(self, name + "_", value)
        if self.stationary:
            self._last_fit = self._last_fit._replace(tied_start=self.startprob_.copy())

    def _unchecked_model(self) -> Model:
        n_states = checks.read_count(self.n_components, "n_components")
        return Model(n_states, self._start(), self._transitions(), self._emission())

    def _model(self) -> Model:
        """The checked model, for inference."""
        if hooks.overrides(self, _DEFAULT_HOOKS) or type(self)._emission is BaseHMM._emission:
            return self._hooks().model()
        return self._plain_model()

    def _plain_model(self) -> Model:
        """The checked model, whatever hooks there are."""
        model = checked_once(self, self._unchecked_model(), self._complete_and_checked)
        if self.stationary:
            self._check_tied_start(model)
        return model

    def _complete_and_checked(self, model: Model) -> Model:
        model = model.structured()
        if unset := model.unset():
            names = ", ".join(name + "_" for name in unset)
            raise NotFittedError(f"this {type(self).__name__} lacks {names}: call fit, or set them")
        emission = model.emission.by_name(self._last_fit.schema)[0]
        return model._replace(emission=emission).checked()

    def _check_tied_start(self, model: Model, *, overwriting: bool = False) -> None:
        """A stationary model has no use for a `startprob_` of the user's own, so it says so."""
        if (given := getattr(self, "startprob_", None)) is None:
            return
        given = checks.as_floats(given, "startprob_")
        if (left := self._last_fit.tied_start) is not None and np.array_equal(given, left):
            return
        if model.values().get("transmat") is not None:
            tied = model.start_weights()
            if given.shape == tied.shape and np.allclose(given, tied, rtol=0, atol=1e-8):
                return
        if not overwriting:
            raise ValueError(
                f"startprob_ was set to {given}, but with stationary=True the start follows from "
                "transmat_. Delete startprob_, or set stationary=False"
            )
        _log.warning("startprob_ is set, but will be overwritten: the model is stationary")

    def _long_run_shares(self, covariates: Array | None) -> Array:
        n_states = checks.read_count(self.n_components, "n_components")
        start, transitions = self._start().checked(n_states), self._transitions().checked(n_states)
        values = transitions.values()
        if any(value is None for value in values.values()):
            self._model()  # Says what is missing.
        unseen = self._last_fit.unseen(values).get("transmat")
        if covariates is None:
            return start.long_run_shares(transitions, unseen, None)
        shares = [start.long_run_shares(transitions, unseen, row[None]) for row in covariates]
        return np.reshape(shares, (len(covariates), n_states))

    # Input.

    def _input_schema(self) -> Schema:
        """The columns and symbols of the last fit or, failing that, of frames among parameters."""
        return self._emission().by_name(self._last_fit.schema)[1]

    def _state_names(self, n_states: int, **learning: bool) -> StateNames:
        return StateNames(n_states, getattr(self, "state_names_", None), **learning)

    def _read_labels(
        self, states: Any, data: Dataset, names: StateNames, goes_on: bool = False
    ) -> Array | None:
        """All that is known of the path. If the data `goes_on`, its last row is no end."""
        labels = None if states is None else read_labels(states, data.bounds, names)
        if self._must_end and not goes_on:
            return ending_in_last(labels, data.bounds, names.n_states)
        return labels

    def _observe(
        self,
        model: Model,
        X: Any,
        lengths: Any,
        covariates: Any = None,
        states: Any = None,
        transcripts: Any = None,
        goes_on: bool = False,
    ) -> Observations:
        """Read and check the input of a query."""
        emission, n_jobs = model.emission, checks.read_n_jobs(self.n_jobs)
        # Only a model of plain arrays lasts, and names say nothing of an array's numbers.
        is_settled = emission._derived is not None or _is_numbers(X, emission)
        schema = self._last_fit.schema if is_settled else self._input_schema()
        data = read_data(emission, X, lengths, schema, n_jobs)
        covariates = self._read_covariates(model, covariates, data)
        if states is not None or self._must_end:
            states = self._read_labels(states, data, self._state_names(model.n_states), goes_on)
        observed = Observations(data, states, None, covariates, emission.n_stateless, n_jobs)
        if transcripts is None:
            return observed
        names = self._state_names(model.n_states)
        return Transcribed(observed, *read_transcripts(transcripts, data.n_sequences, names))

    def _scores(self, X: Any, lengths: Any, *known: Any) -> Array:
        model = self._model()
        observed = self._observe(model, X, lengths, *known)
        return observed.by_sequence(engine.score(observed.problem(model)))

    def _chunked(
        self, X: Any, lengths: Any, covariates: Any, states: Any = None, goes_on: bool = False
    ) -> ChunkedFilter:
        model = self._model()
        return ChunkedFilter(
            model, self._observe(model, X, lengths, covariates, states, None, goes_on)
        )

    def _generator(self, random_state: Any) -> np.random.Generator:
        return checks.read_random_state(self.random_state if random_state is None else random_state)

    # A fit has three steps: `_prepare`, `Fit.run` and `_keep`.

    def _prepare(
        self,
        X: Any,
        lengths: Any,
        covariates: Any,
        states: Any = None,
        weights: Any = None,
        transcripts: Any = None,
    ) -> tuple[Any, Observations]:
        """A fit that is ready to run, and its data. The estimator's parameters do not change."""
        if (adapter := self._hooks()).take_part_in_fits():
            if transcripts is not None:
                self._require_declared("a fit to transcripts")
            return adapter.prepare(X, lengths, covariates, states, weights)
        fit, observed = self._plain_fit(X, lengths, covariates, states, weights, transcripts)
        if fit.n_iter:
            n_rows = fit.source.n_rows
            fit.template = self._last_fit.reopened(fit.template, fit.free, observed, n_rows)
        return fit, observed

    def _keep(self, fit: Fit, model: Model, observed: Observations) -> None:
        """Make a fit's result the estimator's state."""
        self._last_fit = self._last_fit.followed_by(fit, model, observed)
        if observed.names is not None:
            self.state_names_ = observed.names
        elif "state_names_" in vars(self):
            is_bound = observed.tells_states_apart or self._max_jump is not None
            is_bound = is_bound or _has_values(fit.template.emission)
            if not is_bound or np.shape(self.state_names_) != (model.n_states,):
                del self.state_names_  # These are other states.
        self._store(model)

    def _plain_fit(
        self,
        X: Any,
        lengths: Any,
        covariates: Any = None,
        states: Any = None,
        weights: Any = None,
        transcripts: Any = None,
    ) -> tuple[Fit, Observations]:
        (model, schema), monitor = self._template(), self.monitor_
        emission, n_jobs = model.emission, checks.read_n_jobs(self.n_jobs)
        if self.stationary:
            self._check_tied_start(model, overwriting="s" in self.init_params)
        # Parameters that the fit keeps refer to the columns and symbols that came with them.
        has_names = schema.columns is not None or bool(schema.symbols)
        is_bound = has_names and _has_values(emission)
        known = schema if is_bound else None
        source: Observations
        if is_bag(X):
            from fasthmm import _distributed as distributed

            if self._must_end:
                raise ValueError("with must_end=True a fit takes no Dask bag: pass X.compute()")
            others = {"covariates": covariates, "states": states, "sample_weight": weights}
            others["transcripts"] = transcripts
            source, observed = distributed.read(model, X, known, n_jobs, lengths=lengths, **others)
        else:
            data = read_data(emission, X, lengths, known, n_jobs)
            is_named = _has_values(emission) and "state_names_" in vars(self)
            in_order = self._max_jump is not None
            names = self._state_names(model.n_states, may_learn=not is_named, in_order=in_order)
            if transcripts is not None:
                transcripts = read_transcripts(transcripts, data.n_sequences, names)
            observed = Observations(
                data,
                self._read_labels(states, data, names),
                None if weights is None else read_weights(weights, data.n_sequences),
                self._read_covariates(model, covariates, data, learn=True),
                emission.n_stateless,
                n_jobs,
            )
            if transcripts is not None:
                observed = Transcribed(observed, *transcripts)
            source, observed.names = observed.without_weightless(), names.learnt
        model = self._prepared(model, observed.data, observed.covariates)
        checks.read_number(self.tol, "tol")
        n_iter = min(checks.read_count(self.n_iter, "n_iter", 0), monitor.n_iter)
        n_init = None if self.n_init is None else checks.read_count(self.n_init, "n_init")
        free = self._named(model, "params")
        fit = Fit(model, source, free, monitor, n_iter, n_init, self.random_state)
        if self.fixed is None and self.tied is None:
            return fit, observed
        self._require_declared("fixing or tying parameters")
        return ConstrainedFit.of(fit, observed, self.fixed, self.tied), observed

    def _with_constraints(self, model: Model) -> Model:
        """For a checked model in which every parameter is set."""
        if self.fixed is None and self.tied is None:
            return model
        return model._replace(constraints=Constraints.read(model, self.fixed, self.tied))

    def _template(self) -> tuple[Model, Schema]:
        """The checked `_starting_model`, and the columns and symbols that it refers to."""
        if self.implementation not in ("log", "scaling"):
            raise ValueError(f"implementation must be 'log' or 'scaling': {self.implementation!r}")
        model = self._starting_model()
        emission, schema = model.emission.by_name(self._last_fit.schema)
        return model._replace(emission=emission).checked(), schema

    def _blanked(self, model: Model) -> Model:
        """`model` without the parameters that `init_params` names."""
        if not (named := self._named(model, "init_params")):
            return model
        lost = {name: value for name, value in model.values().items() if name in named}
        for name in self._last_fit.users_own(lost):
            _log.warning("%s_ is set, but will be overwritten: init_params names it", name)
        return model.with_values(dict.fromkeys(named))

    def _prepared(self, model: Model, data: Dataset, covariates: Covariates | None) -> Model:
        return model.prepare(data, covariates)

    def _step_online(
        self, X: Any, lengths: Any, states: Any, weights: Any, transcripts: Any
    ) -> None:
        twin = copy.copy(self)
        twin.init_params = ""
        fit, batch = twin._plain_fit(X, lengths, None, states, weights, transcripts)
        model, running = fit.template, self._last_fit.running
        if model.unset():
            names = ", ".join(model.unset())
            raise ValueError(f"partial_fit cannot go on without {names}: call fit first")
        if running is None:
            running = Running.starting_at(model, model, PRESET_ROWS * model.n_states, {})
        model, running = running.step(model, batch, fit.free)
        self._store(model.checked())
        if batch.names is not None:
            self.state_names_ = batch.names
        self._last_fit = self._last_fit._replace(
            schema=batch.data.schema, running=running, task=None
        )

    def _open_unseen(self) -> None:
        """Make possible what the first batch happened to lack."""
        running = self._last_fit.running
        assert running is not None
        if any(rules_out(running.values[name], mask) for name, mask in running.unseen.items()):
            model = self._with_constraints(self._plain_model())
            model = running.opened(model, self._named(model, "params"))
            self._store(model)
            self._last_fit = self._last_fit._replace(running=running.moved_to(model))

    # hmmlearn's hooks, which subclasses override. A model that overrides none never calls them.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        hooks.refuse_internals(cls)

    def _hooks(self) -> hooks.Hooks:
        return hooks.Hooks(self)

    def _overrides(self) -> Set[str]:
        return hooks.overrides(self, _DEFAULT_HOOKS)

    def _is_opaque(self) -> bool:
        return type(self)._emission is BaseHMM._emission

    def _init(self, X: Any, lengths: Any = None) -> None:
        """Set the parameters that are unset or that `init_params` names."""
        self._hooks().init(X, lengths)

    def _check_and_set_n_features(self, X: Array) -> None:
        self._hooks().set_n_features(X)

    def _needs_init(self, code: str, name: str) -> bool:
        """Whether `_init` is to set the attribute `name`, whose letter is `code`."""
        return self._hooks().needs_init(code, name)

    def _check(self) -> None:
        """Refuse invalid parameters, and turn those that are lists into arrays."""
        self._hooks().check()

    def _check_sum_1(self, name: str) -> None:
        checks.require_distributions(checks.as_floats(getattr(self, name), name), name)

    def _compute_log_likelihood(self, X: Any) -> Array:
        """log p(row | state) for one sequence, as `(T, K)`."""
        return self._hooks().log_likelihood(X)

    def _compute_likelihood(self, X: Any) -> Array:
        """p(row | state) for one sequence, as `(T, K)`."""
        return self._hooks().likelihood(X)

    def _generate_sample_from_state(self, state: int, random_state: Seed = None) -> Any:
        """One row that `state` emits. Without emissions of any kind, it is empty."""
        return self._hooks().draw(state, random_state)

    def _initialize_sufficient_statistics(self) -> Statistics:
        """Zeros for "nobs", "start", "trans" and the sums of a built-in family."""
        return self._hooks().steps().new_statistics()

    def _accumulate_sufficient_statistics(
        self,
        stats: Statistics,
        X: Array,
        lattice: Array,
        posteriors: Array,
        fwdlattice: Array,
        bwdlattice: Array,
    ) -> None:
        """Add one sequence. The lattices are in logs unless `implementation` is "scaling"."""
        self._hooks().steps().add_sequence(stats, X, posteriors, lattice, fwdlattice, bwdlattice)

    def _do_mstep(self, stats: Statistics) -> None:
        """Update the transitions and a built-in family's parameters, as far as `params` says."""
        self._hooks().steps().maximize(stats)

    def _get_n_fit_scalars_per_param(self) -> dict[str, int]:
        """The free scalars of the transitions and a built-in family, by letter."""
        return self._hooks().count_by_letter()


_DEFAULT_HOOKS = hooks.hooks_of(BaseHMM)
_BaseHMM = BaseHMM  # hmmlearn has this name too, and packages derive from it.


def _is_numbers(X: Any, emission: Emission) -> bool:
    return type(X) is np.ndarray and not (X.dtype.names or emission.takes_labels)


def _has_values(part: Part) -> bool:
    return any(value is not None for value in part.values().values())


def _warn_of(fit: Fit) -> None:
    """Tell the caller of `fit` what is amiss with its result."""
    if not fit.has_converged:
        message = f"the fit had not converged after n_iter={fit.n_iter} iterations"
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    if fit.has_spare_state:
        message = (
            f"the data supports fewer states than n_components={fit.template.n_states}. "
            "fasthmm.select_n_components compares numbers of states"
        )
        warnings.warn(message, SpareStateWarning, stacklevel=4)


@shared_parameters
class VariationalBaseHMM(BaseHMM):
    """The base of the estimators whose fit finds a posterior distribution over the parameters.

    A fit starts from those priors and posteriors among the attributes that `init_params` does not
    name, and `monitor_.history` holds its lower bound on the evidence. Every other method uses
    point estimates, such as the posterior means `startprob_` and `transmat_`.

    Parameters
    ----------
    n_components, startprob_prior, transmat_prior, algorithm, random_state, n_iter, tol
    verbose, params, init_params, implementation, n_init, stationary, fixed, tied, n_jobs

    Attributes
    ----------
    startprob_prior_, startprob_posterior_ : ndarray of shape (K,)
        The counts of the Dirichlet distributions over the start probabilities.
    transmat_prior_, transmat_posterior_ : ndarray of shape (K, K)
        Those of the Dirichlet distributions over each row of the transition matrix.

    Examples
    --------
    >>> import fasthmm
    >>> isinstance(fasthmm.VariationalGaussianHMM(), fasthmm.base.VariationalBaseHMM)
    True
    """

    startprob_prior_: ArrayAttribute
    startprob_posterior_: ArrayAttribute
    transmat_prior_: ArrayAttribute
    transmat_posterior_: ArrayAttribute

    _is_variational = True

    def _believed_emission(self, n_states: int) -> Emission:
        """The family with its prior and posterior, for fitting."""
        raise NotImplementedError(
            f"{type(self).__name__} has no variational family. Derive it from "
            "VariationalCategoricalHMM or VariationalGaussianHMM, or for emissions of your own, "
            "from BaseHMM"
        )

    def _starting_model(self) -> Model:
        points = self._blanked(self._unchecked_model())  # For its checks and warnings.
        given = {name: value for name, value in points.values().items() if value is not None}
        for name in self._last_fit.edited(given):
            posterior = ("scale" if name == "covars" else name) + "_posterior_"
            if name != "means" and getattr(self, posterior, None) is not None:
                message = "%s_ is set, but will be overwritten: the fit starts from %s"
                _log.warning(message, name, posterior)
        n_states = checks.read_count(self.n_components, "n_components")
        start, start_total = self._dirichlet("startprob", "s", (n_states,))
        matrix, matrix_total = self._dirichlet("transmat", "t", (n_states, n_states))
        return Model(
            n_states,
            DirichletStart(start, self._prior("startprob", "s"), startprob_total=start_total),
            DirichletTransitions(matrix, matrix_total).under(self._prior("transmat", "t"), None),
            self._believed_emission(n_states),
        )

    def _preset(self, name: str, letter: str) -> Any:
        """The attribute, unless it is unset or to be initialised."""
        value = getattr(self, name, None)
        if letter not in self.init_params:
            return value
        if value is not None and self._last_fit.n_free is None and name not in _POINT_ESTIMATES:
            _log.warning("%s is set, but will be overwritten: init_params names it", name)
        return None

    def _prior(self, name: str, letter: str) -> Any:
        preset = self._preset(name + "_prior_", letter)
        return getattr(self, name + "_prior") if preset is None else preset

    def _positive(self, name: str, letter: str, shape: tuple[int | None, ...]) -> Array | None:
        """A checked preset. None in `shape` stands for any length of the last axis."""
        if (value := self._preset(name, letter)) is None:
            return None
        if name.startswith("emissionprob"):
            value = Categorical(value).by_name(self._last_fit.schema)[0].values()["emissionprob"]
        array = checks.as_floats(value.toarray() if checks.is_sparse(value) else value, name)
        expected = tuple(np.atleast_1d(array).shape[-1] if n is None else n for n in shape)
        if array.shape != expected or not array.size:
            raise ValueError(f"{name} must have shape {expected}, but has {array.shape}")
        checks.require_between(array, name, "finite and positive for a variational fit", 0.0)
        return array

    def _dirichlet(self, name: str, letter: str, shape: tuple[int | None, ...]) -> Dirichlet:
        """The preset posterior or, failing that, a preset point estimate to centre one on."""
        if (counts := self._positive(name + "_posterior_", letter, shape)) is not None:
            return Dirichlet.of(counts)
        return Dirichlet(self._positive(name + "_", letter, shape), None)


# `_blanked` warns of these.
_POINT_ESTIMATES = ("startprob_", "transmat_", "emissionprob_", "means_posterior_", "_covars_")
