"""Scoring, decoding and sampling."""

import math
from typing import Any

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._estimators.attributes import Attributes, is_bag
from fasthmm._model.labels import Labelled
from fasthmm._model.observations import add_up
from fasthmm._typing import Array

DECODER_ALGORITHMS = frozenset({"viterbi", "map"})


class Decoding(Attributes):
    algorithm: str

    def score(self, X: Any, lengths: Any = None, *, covariates: Any = None) -> float:
        """The log-likelihood of all sequences together; -inf if one is impossible."""
        if is_bag(X):
            from fasthmm import _distributed as distributed

            return distributed.score(self, X, lengths, covariates)
        return add_up(self.score_sequences(X, lengths, covariates=covariates))

    def score_sequences(self, X: Any, lengths: Any = None, *, covariates: Any = None) -> Array:
        """The log-likelihood of each sequence."""
        model = self._model()
        observed = self._observe(model, X, lengths, covariates)
        return observed.by_sequence(engine.score(observed.problem(model)))

    def score_samples(
        self, X: Any, lengths: Any = None, *, covariates: Any = None, out: Array | None = None
    ) -> tuple[float, Array]:
        """The log-likelihood, and the posteriors of `predict_proba`."""
        model = self._model()
        observed = self._observe(model, X, lengths, covariates)
        shape = (observed.n_rows, model.n_states)
        posteriors = (
            _new_result(shape, np.float64)
            if out is None
            else _checked_out(out, shape, None, observed)
        )
        problem = observed.problem(model)
        log_likelihood = observed.possible(problem, engine.smooth(problem, posteriors))
        return observed.total(log_likelihood), posteriors if out is None else out

    def predict_proba(
        self, X: Any, lengths: Any = None, *, covariates: Any = None, out: Array | None = None
    ) -> Array:
        """p(state at t | the whole sequence), as `(T, K)`, written into `out` if given.

        Each row depends on later rows too. A backtest needs `filter`, which does not look ahead.
        """
        return self.score_samples(X, lengths, covariates=covariates, out=out)[1]

    def decode(
        self,
        X: Any,
        lengths: Any = None,
        algorithm: str | None = None,
        *,
        covariates: Any = None,
        out: Array | None = None,
    ) -> tuple[float, Array]:
        """A path of states and its joint log-probability with the data.

        "viterbi" finds the likeliest path. "map" takes the likeliest state of each step, which
        may join into an impossible path, of log-probability -inf.
        """
        return self._decode(X, lengths, algorithm or self.algorithm, covariates, out, scored=True)

    def predict(
        self, X: Any, lengths: Any = None, *, covariates: Any = None, out: Array | None = None
    ) -> Any:
        """The path of `decode`, written into `out` if given, which may be any integer array.

        Each state depends on later rows too. A backtest needs `filter`, which does not look ahead.
        """
        if is_bag(X):
            from fasthmm import _distributed as distributed

            return distributed.predict(self, X, lengths, covariates, out)
        return self._decode(X, lengths, self.algorithm, covariates, out, scored=False)[1]

    def _decode(
        self, X: Any, lengths: Any, algorithm: str, covariates: Any, out: Any, *, scored: bool
    ) -> tuple[float, Array]:
        if not isinstance(algorithm, str) or algorithm not in DECODER_ALGORITHMS:
            raise ValueError(f"algorithm must be 'viterbi' or 'map', but is {algorithm!r}")
        model = self._model()
        observed = self._observe(model, X, lengths, covariates)
        problem, shape = observed.problem(model), (observed.n_rows,)
        if out is None:
            out = path = _new_result(shape, np.int64)
        else:
            path = _checked_out(out, shape, model.n_states, observed)
        if algorithm == "viterbi":
            log_probs = observed.possible(problem, engine.decode(problem, path))
            return observed.total(log_probs) if scored else np.nan, out
        observed.possible(problem, engine.smooth(problem, path=path))
        if not scored:
            return np.nan, out
        on_path = problem._replace(likelihoods=Labelled(problem.likelihoods, path))
        return observed.total(observed.by_sequence(engine.score(on_path))), out

    def sample(
        self,
        n_samples: int = 1,
        random_state: Any = None,
        currstate: int | None = None,
        *,
        covariates: Any = None,
    ) -> tuple[Array, Array]:
        """Draw one sequence and its states. `currstate` fixes the first state."""
        model, n_rows = self._model(), checks.read_count(n_samples, "n_samples", 0)
        if currstate is not None and checks.read_count(currstate, "currstate", 0) >= model.n_states:
            raise ValueError(f"currstate must be below {model.n_states}, but is {currstate}")
        rng = checks.read_random_state(self.random_state if random_state is None else random_state)
        states = np.empty(0, np.int64)
        if n_rows:
            covariates = self._read_covariates(covariates, np.array([0, n_rows]), learn=False)
            states = model.sample_states(n_rows, currstate, covariates, rng)
        return self._as_labels(model.emission.sample(states, rng)), states

    def get_stationary_distribution(self) -> Array:
        """The long-run share of each state. Where that depends on the start, `startprob_` rules."""
        return self._long_run_shares(None)


def _new_result(shape: tuple[int, ...], dtype: type) -> Array:
    try:
        return np.empty(shape, dtype)
    except MemoryError:
        raise MemoryError(
            f"the result, of shape {shape}, would take {8 * math.prod(shape) / 2**30:,.1f} GiB. "
            "Pass out=, which may be a memory map or, for a path, of a narrow integer type"
        ) from None


def _checked_out(out: Any, shape: tuple[int, ...], n_states: int | None, observed: Any) -> Array:
    """`out` as a plain array: for a path if `n_states` is given, and otherwise for posteriors."""
    if not isinstance(out, np.ndarray) or not (out.flags.behaved and out.dtype.isnative):
        raise ValueError("out must be a writable, aligned NumPy array in native byte order")
    checks.require_shape(out, "out", shape, "(rows of X,)" if n_states else "(rows of X, states)")
    if n_states is None and out.dtype != np.float64:
        raise ValueError(f"out must have dtype float64, but has {out.dtype}")
    if n_states and (out.dtype.kind not in "iu" or np.iinfo(out.dtype).max < n_states - 1):
        raise ValueError(f"out must have an integer dtype for {n_states} states, not {out.dtype}")
    if np.may_share_memory(out, observed.data.values):
        raise ValueError("out must not share memory with X")
    return np.asarray(out)
