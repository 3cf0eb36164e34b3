"""One transition matrix for all rows, under a Dirichlet prior."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._data.covariates import Covariates
from fasthmm._kernels import draws
from fasthmm._model import discrete
from fasthmm._model.chain import Transitions
from fasthmm._model.part import Parameter, derived
from fasthmm._typing import Array, Values
from fasthmm.transitions._stationary import stationary_distribution
from fasthmm.transitions._stationary_m_step import (
    LEAST_SHARE,
    STARTS,
    start_gradient,
    stationary_m_step,
)

TRANSMAT = Parameter("transmat", "t", "simplex", (0, 1))
_DENSE = np.empty(0, np.int64)
_SPARSE_FROM = 257  # States of a left-to-right model.
_STAYING = 0.9  # Near one, so that a fit's first steps gain little by racing to the last state.


@dataclass(eq=False)
class Constant(Transitions):
    """One transition matrix for all rows. It is the default without covariates.

    Parameters
    ----------
    transmat : array-like or sparse array of shape (K, K), optional
        The probability of going from the row's state to the column's. Its zeros are impossible
        transitions, and a sparse one is never made dense.

    Examples
    --------
    >>> from fasthmm.transitions import Constant
    >>> model = fasthmm.HMM(2, transitions=Constant([[0.9, 0.1], [0.3, 0.7]]))
    >>> model.get_stationary_distribution()
    array([0.75, 0.25])
    """

    transmat: Values = None
    # The estimator's settings. `max_jump` is set for a left-to-right model.
    transmat_prior: Any = field(default=1.0, init=False, repr=False)
    max_jump: int | None = field(default=None, init=False, repr=False)

    is_recordable = True
    _prior: Array = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return (TRANSMAT,)

    def under(self, transmat_prior: Any, max_jump: int | None) -> Self:
        self.transmat_prior, self.max_jump = transmat_prior, max_jump
        return self

    def fitted(self) -> Self:
        new = super().fitted()
        for setting in ("transmat_prior", "max_jump"):
            vars(new).pop(setting, None)
        return new

    def checked(self, n_states: int) -> Self:
        if self.transmat is None:
            return self.structured(n_states)
        matrix = checks.read_transmat(self.transmat, "transmat_", n_states)
        if self.max_jump is not None:
            _require_band(matrix, self.max_jump)
        return self.replace(transmat=matrix)

    def structured(self, n_states: int) -> Self:
        if self.max_jump is not None and self.transmat is None:
            return self.replace(transmat=_band(n_states, self.max_jump))
        return self

    def prepare(self, n_states: int, covariates: Covariates | None) -> Self:
        if self.transmat is None:
            what = f"a dense transition matrix for {n_states:,} states"
            checks.require_room(n_states**2, what, "Preset a scipy.sparse transmat_.")
        if checks.is_sparse(self.transmat):
            prior = _read_sparse_prior(self.transmat_prior, self.transmat)
        else:
            prior = discrete.read_prior(self.transmat_prior, "transmat_prior", (n_states, n_states))
        return self.replace(_prior=prior)

    def filled(self, transmat: Array | None) -> Self:
        return self.replace(transmat=transmat if self.transmat is None else self.transmat)

    def states_are_alike(self) -> bool:
        prior = self._prior
        if prior.size > 1 and not checks.is_sparse(self.transmat):
            staying = np.eye(round(prior.size**0.5), dtype=bool).ravel()
            return not (np.ptp(prior[staying]) or np.ptp(prior[~staying]))
        return not np.ptp(prior)

    def matrices(self, covariates: Array | None) -> Any:
        if covariates is not None:
            raise ValueError("this model's transitions do not depend on covariates")
        return self.transmat

    def chain(self, covariates: Array | None) -> engine.Chain:
        return self._constant_chain()

    @derived
    def _constant_chain(self) -> engine.Chain:
        return engine.ConstantChain(self.matrices(None))

    def m_step(self, statistics: engine.Statistics, free: Set[str]) -> Self:
        if "transmat" not in free:
            return self
        matrix, counts = self.transmat, statistics["transitions"]
        entries, offsets = self._stored()
        if STARTS in statistics:
            exponents = discrete.exponents(entries, counts, self._prior, offsets)
            matrix = stationary_m_step(matrix, exponents, statistics[STARTS])
        elif isinstance(matrix, np.ndarray):
            matrix = discrete.estimate(matrix, counts, self._prior)
        else:
            matrix = matrix.copy()
            matrix.data = discrete.estimate(entries, counts, self._prior, offsets)
        return self.replace(transmat=matrix)

    def q_function(self, statistics: engine.Statistics) -> tuple[float, dict[str, Array]]:
        entries, offsets = self._stored()
        counts, starts = statistics["transitions"], statistics.get(STARTS)
        value, gradient = discrete.q_function(entries, counts, self._prior, offsets)
        if starts is not None:
            value += float((starts * np.log(np.maximum(self.equilibrium(), LEAST_SHARE))).sum())
            gradient += start_gradient(self.transmat, starts).reshape(gradient.shape)
        return value, {"transmat": gradient}

    def counts(self, statistics: engine.Statistics) -> Array | None:
        if not isinstance(self.transmat, np.ndarray):
            return None
        return statistics["transitions"].reshape(self.transmat.shape)

    def _stored(self) -> tuple[Array, Array]:
        """The entries of `transmat`, and the offsets of their rows if it is sparse."""
        if isinstance(self.transmat, np.ndarray):
            return self.transmat, _DENSE
        return self.transmat.data, self.transmat.indptr.astype(np.int64)

    @derived
    def equilibrium(self) -> Array:
        return stationary_distribution(self.transmat)

    def long_run_shares(
        self, startprob: Array | None, unseen: Array | None, covariates: Array | None
    ) -> Array:
        return stationary_distribution(self.transmat, startprob, unseen)

    def walk(self, covariates: Array | None, uniforms: Array, path: Array) -> None:
        matrix = self.matrices(covariates)
        if isinstance(matrix, np.ndarray):
            offsets, targets = discrete.dense_offsets(matrix.size, len(matrix)), _DENSE
        else:
            offsets, targets = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
            matrix = matrix.data
        draws.walk(offsets, targets, discrete.cumulative(matrix, offsets), uniforms, path)


def _read_sparse_prior(value: Any, transmat: Any) -> Array:
    """A prior with one entry, or one for each stored transition. It is never made dense."""
    prior = checks.as_floats(value, "transmat_prior")
    checks.require_non_negative(prior, "transmat_prior")
    if prior.size == 1:
        return prior.ravel()
    if prior.ndim > 2 or set(prior.shape) - {1, transmat.shape[0]}:
        raise ValueError(
            f"transmat_prior has shape {prior.shape}, which does not fit {transmat.shape}"
        )
    return np.broadcast_to(prior, transmat.shape)[transmat.tocoo().coords]


def _band(n_states: int, max_jump: int) -> Any:
    """A matrix that mostly stays, and otherwise takes any of the allowed jumps."""
    from scipy.sparse import diags_array

    reach = np.minimum(np.arange(n_states)[::-1], max_jump)
    jumps = range(reach[0] + 1)
    checks.require_room(n_states * len(jumps), f"jumps of up to {max_jump:,}", "Lower max_jump.")
    diagonals = [(1 - _STAYING) / reach[:-jump] for jump in jumps[1:]]
    matrix = diags_array([np.where(reach, _STAYING, 1.0), *diagonals], offsets=jumps, format="csr")
    return matrix if n_states >= _SPARSE_FROM else matrix.toarray()


def _require_band(transmat: Any, max_jump: int) -> None:
    sources, targets = transmat.nonzero()
    if (outside := (targets < sources) | (targets - sources > max_jump)).any():
        i, j = sources[outside.argmax()], targets[outside.argmax()]
        raise ValueError(
            f"a left-to-right model with max_jump={max_jump} cannot move from state {i} to {j}, "
            f"but transmat_[{i}, {j}] is {transmat[i, j]}"
        )
