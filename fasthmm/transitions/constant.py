"""A start vector and one transition matrix, with Dirichlet priors."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._kernels import draws
from fasthmm._model import discrete
from fasthmm._model.part import Parameter, Part, derived
from fasthmm._typing import Array
from fasthmm.transitions._left_to_right import band, require_band
from fasthmm.transitions._stationary_distribution import stationary_distribution

STARTPROB = Parameter("startprob", "s", "simplex")
TRANSMAT = Parameter("transmat", "t", "simplex", (0, 1))
_DENSE = np.empty(0, np.int64)


@dataclass(eq=False)
class Transitions(Part):
    """`transmat` is an array, or a CSR array that is never made dense."""

    startprob: Any = None
    transmat: Any = None
    startprob_prior: Any = 1.0
    transmat_prior: Any = 1.0
    max_jump: int | None = None  # Set for a left-to-right model.

    closed_form = True  # Whether one M-step on known states reaches the maximum.
    _priors: tuple[Array, Array] = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return STARTPROB, TRANSMAT

    def checked(self, n_states: int) -> Self:
        start, matrix = self.startprob, self.transmat
        if start is not None:
            start = checks.as_floats(start, "startprob_")
            checks.require_shape(start, "startprob_", (n_states,), "(n_components,)")
            checks.require_distributions(start, "startprob_")
        if matrix is not None:
            matrix = checks.read_transmat(matrix, "transmat_", n_states)
            if self.max_jump is not None:
                require_band(matrix, self.max_jump)
        return self.replace(startprob=start, transmat=matrix).structured(n_states)

    def structured(self, n_states: int) -> Self:
        """A copy in which a structure, such as left-to-right, fills in what is unset."""
        if self.max_jump is None:
            return self
        start, matrix = self.startprob, self.transmat
        return self.replace(
            startprob=np.eye(1, n_states)[0] if start is None else start,
            transmat=band(n_states, self.max_jump) if matrix is None else matrix,
        )

    def prepare(self, n_states: int, covariates: Array | None) -> "Transitions":
        """A copy that is ready to be fitted, of another class if there are covariates."""
        if covariates is not None:
            from fasthmm.transitions.logit import LogitTransitions

            return LogitTransitions.of(self).checked(n_states).prepare(n_states, covariates)
        return self._with_priors(n_states)

    def _with_priors(self, n_states: int) -> Self:
        if self.transmat is None:
            what = f"a dense transition matrix for {n_states:,} states"
            checks.require_room(n_states**2, what, "Preset a scipy.sparse transmat_.")
        start_prior = discrete.read_prior(self.startprob_prior, "startprob_prior", (n_states,))
        shape = (n_states, n_states)
        if checks.is_sparse(self.transmat):
            prior = _read_sparse_prior(self.transmat_prior, self.transmat)
        else:
            prior = discrete.read_prior(self.transmat_prior, "transmat_prior", shape)
        return self.replace(_priors=(start_prior, prior))

    def filled(self, startprob: Array, transmat: Array | None) -> Self:
        """A copy in which what is unset starts from the given probabilities."""
        return self.replace(
            startprob=startprob if self.startprob is None else self.startprob,
            transmat=transmat if self.transmat is None else self.transmat,
        )

    def restarted(self, moves: Array) -> Self:
        """A copy in which the chances of these moves are those in `transmat`."""
        return self

    def long_run_shares(self, unseen: Array | None, covariates: Array | None = None) -> Array:
        """The stationary distribution. `unseen` marks the moves that a fit never saw."""
        return stationary_distribution(self.transmat, self.startprob, unseen)

    def states_are_alike(self) -> bool:
        start_prior, prior = self._priors
        if prior.size > 1 and not checks.is_sparse(self.transmat):
            staying = np.eye(round(prior.size**0.5), dtype=bool).ravel()
            return not (np.ptp(start_prior) or np.ptp(prior[staying]) or np.ptp(prior[~staying]))
        return not (np.ptp(start_prior) or np.ptp(prior))

    def start(self) -> Array:
        """The weights of a sequence's first state."""
        return self.startprob

    def attributes(self) -> dict[str, Any]:
        """What an estimator keeps of a fit, by name without the trailing underscore."""
        return self.values()

    def matrices(self, covariates: Array | None) -> Any:
        """The `(K, K)` matrix, dense or CSR, or the `(n, K, K)` moves into n rows of covariates."""
        if covariates is not None:
            raise ValueError("this model's transitions do not depend on covariates")
        return self.transmat

    def chain(self, covariates: Array | None) -> engine.Chain:
        return self._constant_chain()

    @derived
    def _constant_chain(self) -> engine.Chain:
        return engine.ConstantChain(self.matrices(None))

    def m_step(self, starts: Array, sums: engine.Statistics, free: Set[str]) -> Self:
        start, matrix = self.startprob, self.transmat
        start_prior, prior = self._priors
        if "startprob" in free:
            start = discrete.estimate(start, starts, start_prior)
        if "transmat" in free and isinstance(matrix, np.ndarray):
            matrix = discrete.estimate(matrix, sums["transitions"], prior)
        elif "transmat" in free:
            matrix, offsets = matrix.copy(), matrix.indptr.astype(np.int64)
            matrix.data = discrete.estimate(matrix.data, sums["transitions"], prior, offsets)
        return self.replace(startprob=start, transmat=matrix)

    def sample(
        self, n_rows: int, first: int | None, covariates: Array | None, rng: np.random.Generator
    ) -> Array:
        """A path of at least one step, from the state `first` if that is given."""
        path = np.zeros(n_rows, np.int64)
        path[0] = discrete.draw(self.start(), path[:1], rng)[0] if first is None else first
        self._walk(covariates, rng.random(n_rows), path)
        return path

    def _walk(self, covariates: Array | None, uniforms: Array, path: Array) -> None:
        matrix = self.matrices(covariates)
        if isinstance(matrix, np.ndarray):
            offsets, targets = discrete.dense_offsets(matrix.size, len(matrix)), _DENSE
        else:
            offsets, targets = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
            matrix = matrix.data
        draws.walk(offsets, targets, discrete.cumulative(matrix, offsets), uniforms, path)


def _read_sparse_prior(value: Any, transmat: Any) -> Array:
    """A prior with one entry, or one for each stored move. A row is never spread over all rows."""
    prior = checks.as_floats(value, "transmat_prior")
    checks.require_non_negative(prior, "transmat_prior")
    if prior.size == 1:
        return prior.ravel()
    if prior.ndim > 2 or set(prior.shape) - {1, transmat.shape[0]}:
        raise ValueError(
            f"transmat_prior has shape {prior.shape}, which does not fit {transmat.shape}"
        )
    return np.broadcast_to(prior, transmat.shape)[transmat.tocoo().coords]
