"""Transitions that depend on covariates through a multinomial logit."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._kernels import logit
from fasthmm._model.part import Parameter
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array
from fasthmm.transitions._logit_likelihoods import LogitLikelihoods
from fasthmm.transitions._regression import Basis, Regression
from fasthmm.transitions._stationary_distribution import stationary_distribution
from fasthmm.transitions.constant import STARTPROB, TRANSMAT, Transitions

COEFS = Parameter("transition_coefs", "t", "real", (0, 1))
MOST_STATES = 256  # Every step has a dense matrix of its own.
_BLOCK_ENTRIES = 2**20  # Of the matrices that exist at once in a pass over many rows.
_NEGLIGIBLE = 1e-4  # The most that the chance of an unseen move may be at other covariates.


@dataclass(eq=False)
class LogitTransitions(Transitions):
    """P(j | i, x) ∝ exp(transition_coefs[i, j] · (1, x)), and zero where `transmat` is zero.

    Otherwise `transmat` only gives unset coefficients a start, and a fit does not move it.
    """

    transition_coefs: Any = None
    names: tuple[str | int, ...] | None = None  # Of the covariates, if they came with any.
    rank: int | None = None  # How many of them were neither constant nor collinear in a fit.
    separated: Array | None = None  # The moves whose coefficients a fit's data did not bound.

    closed_form = False
    _basis: Basis = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return STARTPROB, TRANSMAT, COEFS

    def checked(self, n_states: int) -> Self:
        if n_states > MOST_STATES:
            raise ValueError(
                f"covariates allow up to {MOST_STATES} states, but n_components is {n_states}"
            )
        chain = super().checked(n_states)
        if self.transition_coefs is None:
            return chain
        coefs = COEFS.checked(self.transition_coefs, n_states)
        if coefs.ndim != 3 or coefs.shape[2] < 2:
            raise ValueError(
                "transition_coefs_ must have shape (n_components, n_components, 1 + covariates), "
                f"but has {coefs.shape}"
            )
        if coefs.diagonal().any():
            term, state = np.argwhere(coefs.diagonal())[0]
            raise ValueError(
                "transition_coefs_ must be zero for staying, which is the reference, but "
                f"transition_coefs_[{state}, {state}, {term}] is {coefs[state, state, term]}"
            )
        is_current = self.separated is not None and self.separated.shape == coefs.shape[:2]
        return chain.replace(
            transition_coefs=coefs, separated=self.separated if is_current else None
        )

    @classmethod
    def of(cls, chain: Transitions, **more: Any) -> Self:
        priors = chain.startprob_prior, chain.transmat_prior
        return cls(chain.startprob, chain.transmat, *priors, chain.max_jump, **more)

    def structured(self, n_states: int) -> Self:
        chain = super().structured(n_states)
        if chain.transmat is None and chain.transition_coefs is not None:
            return chain.replace(transmat=np.full((n_states, n_states), 1 / n_states))
        return chain

    def prepare(self, n_states: int, covariates: Array | None) -> Self:
        names = getattr(covariates, "names", None)
        covariates = np.asarray(self._required(covariates))
        chain = self._with_priors(n_states)
        if (least := chain._priors[1].min()) < 1:
            raise ValueError(f"with covariates transmat_prior must be 1 or more, but has {least}")
        basis = Basis.of(covariates)
        return chain.replace(names=names, rank=int(basis.varying.sum()), _basis=basis)

    def filled(self, startprob: Array, transmat: Array | None) -> Self:
        chain = super().filled(startprob, transmat)
        if chain.transition_coefs is None:
            matrix, states = _dense(chain.transmat), np.arange(len(startprob))
            odds = matrix / matrix[states, _references(matrix > 0), None]
            chain.transition_coefs = np.zeros((*matrix.shape, 1 + len(self._basis.centre)))
            np.log(odds, out=chain.transition_coefs[..., 0], where=odds > 0)
        return chain

    def restarted(self, moves: Array) -> Self:
        if self.transition_coefs is None:
            return self
        moves, states = self._as_dense(moves), np.arange(len(self.transition_coefs))
        moves = moves | moves[states, _references(self._possible()), None]
        flat = self.replace(transition_coefs=None).filled(np.ones(len(states)), None)
        coefs = np.where(moves[..., None], flat.transition_coefs, self.transition_coefs)
        return self.replace(transition_coefs=coefs)

    def long_run_shares(self, unseen: Array | None, covariates: Array | None = None) -> Array:
        """At one row of `covariates`, or else at their means in the fit."""
        if covariates is None:
            return super().long_run_shares(unseen)
        matrix = self.matrices(covariates)[0]
        if unseen is not None:  # A move that was unseen at the means may be usual elsewhere.
            unseen = self._as_dense(unseen) & (matrix < _NEGLIGIBLE)
        return stationary_distribution(matrix, self.startprob, unseen)

    def _as_dense(self, mask: Array) -> Array:
        """A mask of the entries that `transmat` stores, as `(K, K)`."""
        if not checks.is_sparse(self.transmat):
            return mask
        dense = np.zeros(self.transmat.shape, bool)
        dense[self.transmat.tocoo().coords] = mask
        return dense

    def take_states(self, states: Array) -> Self:
        chain = super().take_states(states)
        if self.separated is not None:
            chain.separated = self.separated[np.ix_(states, states)]
        return chain

    def count_free(self, free: Set[str]) -> dict[str, int]:
        counts = super().count_free(free)
        if COEFS.name in counts:
            n_moves = TRANSMAT.count_free(self.transmat)
            n_terms = self.transition_coefs.shape[2]
            n_terms = n_terms if self.rank is None else min(1 + self.rank, n_terms)
            counts[COEFS.name] = n_moves * n_terms
        return counts | {name: 0 for name in counts if name == TRANSMAT.name}

    def attributes(self) -> dict[str, Any]:
        """`transmat` is the matrix at the mean covariates, with zeros only where it had them."""
        typical = self.matrices(self._basis.centre[None])[0]
        matrix = np.where(self._possible(), np.maximum(typical, 1e-300), 0.0)
        if checks.is_sparse(self.transmat):
            matrix = type(self.transmat)(matrix)
        found = {"covariate_rank": self.rank, "separated": self.separated}
        return self.values() | {"transmat": matrix, "covariate_names": self.names} | found

    def _possible(self) -> Array:
        return _dense(self.transmat) > 0

    def _barriers(self) -> Array:
        barriers = np.zeros(self.transition_coefs.shape)
        barriers[~self._possible(), 0] = -np.inf
        return barriers

    def _required(self, covariates: Array | None) -> Array:
        if covariates is None:
            raise ValueError("covariates are required, since this model has transition_coefs_")
        coefs = self.transition_coefs
        if coefs is not None and covariates.shape[1] != coefs.shape[2] - 1:
            raise ValueError(
                f"covariates has {covariates.shape[1]} columns, but transition_coefs_ has slopes "
                f"for {coefs.shape[2] - 1}"
            )
        return covariates

    def matrices(self, covariates: Array | None) -> Array:
        covariates, coefs = self._required(covariates), self.transition_coefs + self._barriers()
        (n_rows, width), n_states = covariates.shape, len(coefs)
        padded = np.zeros((-(-n_rows // LANES), LANES, width))
        padded.reshape(-1, width)[:n_rows] = covariates
        lanes = np.empty((len(padded), n_states**2, LANES))
        logit.fill_moves(coefs, padded.transpose(0, 2, 1).copy(), False, lanes)
        return lanes.transpose(0, 2, 1).copy().reshape(-1, n_states, n_states)[:n_rows]

    def chain(self, covariates: Array | None) -> engine.Chain:
        coefs = self.transition_coefs + self._barriers()
        likelihoods = LogitLikelihoods(coefs, np.asarray(self._required(covariates)))
        return engine.VaryingChain(len(coefs), likelihoods)

    def m_step(self, starts: Array, sums: engine.Statistics, free: Set[str]) -> Self:
        chain = super().m_step(starts, sums, free - {TRANSMAT.name})
        if COEFS.name in free:
            moments, blocks = self._with_prior(sums["moments"], sums["departures"].blocks)
            movable = self._possible()
            movable[np.arange(len(starts)), _references(movable)] = False
            regression = Regression(moments, blocks, self._basis)
            chain.transition_coefs = regression.m_step(
                self.transition_coefs, self._barriers(), movable
            )
            if regression.information is not None:
                chain.separated = _separated(regression.information.unbounded(), movable)
        return chain

    def _with_prior(self, moments: Array, blocks: list[Any]) -> tuple[Array, list[Any]]:
        """The prior counts as `transmat_prior` - 1 moves seen at the mean covariates."""
        prior, possible, centre = self._priors[1], self._possible(), self._basis.centre
        if (prior == 1).all():
            return moments, blocks
        extra = np.zeros(possible.shape)
        stored = self.transmat.tocoo().coords if checks.is_sparse(self.transmat) else extra == 0
        extra[stored] = prior - 1
        extra *= possible
        in_lanes = np.ones((1, 1, LANES))
        block = centre[:, None] * in_lanes, extra.sum(axis=1)[:, None] * in_lanes / LANES
        return moments + extra[..., None] * np.append(1.0, centre), [*blocks, block]

    def _walk(self, covariates: Array | None, uniforms: Array, path: Array) -> None:
        covariates = self._required(covariates)
        stride = _BLOCK_ENTRIES // len(self.transition_coefs) ** 2
        for begin in range(1, len(path), stride):
            matrices = self.matrices(covariates[begin : begin + stride])
            logit.walk(matrices, uniforms[begin:], path[begin - 1 :])


def _separated(unbounded: Array, movable: Array) -> Array:
    """Where only a state's reference move is unbounded, its other moves run off together."""
    own = unbounded & movable
    together = unbounded.any(axis=1, keepdims=True) & ~own.any(axis=1, keepdims=True)
    return np.asarray(own | (movable & together))


def _dense(matrix: Any) -> Array:
    return matrix.toarray() if checks.is_sparse(matrix) else matrix


def _references(possible: Array) -> Array:
    """The move of each state that its others are measured against: staying, if it can."""
    return np.where(possible.diagonal(), np.arange(len(possible)), possible.argmax(axis=1))
