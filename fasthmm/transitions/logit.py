"""Transitions that depend on covariates through a multinomial logit."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._kernels import logit
from fasthmm._model.chain import Transitions
from fasthmm._model.part import Parameter
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array
from fasthmm.transitions._regression import Basis, Regression
from fasthmm.transitions._stationary import stationary_distribution
from fasthmm.transitions.constant import TRANSMAT, Constant

COEFS = Parameter("transition_coefs", "t", "real", (0, 1))
MOST_STATES = 256  # Every step has a dense matrix of its own.
_BLOCK_ENTRIES = 2**20  # Of the matrices that exist at once in a pass over many rows.
_NEGLIGIBLE = 1e-4  # The most that the chance of an unseen transition may be at other covariates.


@dataclass(eq=False)
class Logit(Constant):
    """P(j | i, x) ∝ exp(transition_coefs[i, j] · (1, x)), and zero where `transmat` is zero.

    Otherwise `transmat` only gives unset coefficients a start, and a fit does not change it.
    """

    transition_coefs: Any = None
    names: tuple[str | int, ...] | None = None  # Of the covariates, if they came with any.
    rank: int | None = None  # How many of them were neither constant nor collinear in a fit.
    separated: Array | None = None  # The transitions whose coefficients a fit's data did not bound.

    closed_form = False
    _basis: Basis = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return TRANSMAT, COEFS

    def checked(self, n_states: int) -> Self:
        if n_states > MOST_STATES:
            raise ValueError(
                f"covariates allow up to {MOST_STATES} states, but n_components is {n_states}"
            )
        new = super().checked(n_states)
        if self.transition_coefs is None:
            return new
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
        return new.replace(transition_coefs=coefs, separated=self.separated if is_current else None)

    @classmethod
    def of(cls, transitions: Transitions) -> Self:
        """With the settings and parameters of `transitions`, which may lack coefficients."""
        return cls(**transitions.get_params(deep=False))

    def structured(self, n_states: int) -> Self:
        new = super().structured(n_states)
        if new.transmat is None and new.transition_coefs is not None:
            return new.replace(transmat=np.full((n_states, n_states), 1 / n_states))
        return new

    def prepare(self, n_states: int, covariates: Array | None) -> Self:
        names = getattr(covariates, "names", None)
        covariates = np.asarray(self._required(covariates))
        new = super().prepare(n_states, covariates)
        if (least := new._prior.min()) < 1:
            raise ValueError(f"with covariates transmat_prior must be 1 or more, but has {least}")
        basis = Basis.of(covariates)
        return new.replace(names=names, rank=int(basis.varying.sum()), _basis=basis)

    def filled(self, transmat: Array | None) -> Self:
        new = super().filled(transmat)
        if new.transition_coefs is None:
            matrix = _dense(new.transmat)
            states = np.arange(len(matrix))
            odds = matrix / matrix[states, _references(matrix > 0), None]
            new.transition_coefs = np.zeros((*matrix.shape, 1 + len(self._basis.centre)))
            np.log(odds, out=new.transition_coefs[..., 0], where=odds > 0)
        return new

    def restarted(self, entries: Array) -> Self:
        if self.transition_coefs is None:
            return self
        entries, states = self._as_dense(entries), np.arange(len(self.transition_coefs))
        entries = entries | entries[states, _references(self._possible()), None]
        flat = self.replace(transition_coefs=None).filled(None)
        coefs = np.where(entries[..., None], flat.transition_coefs, self.transition_coefs)
        return self.replace(transition_coefs=coefs)

    def log_odds(self) -> tuple[Array, Array | None]:
        return self.transition_coefs, self.separated

    def long_run_shares(
        self, startprob: Array | None, unseen: Array | None, covariates: Array | None
    ) -> Array:
        """At one row of `covariates`, or else at their means in the fit."""
        if covariates is None:
            return super().long_run_shares(startprob, unseen, None)
        matrix = self.matrices(covariates)[0]
        if unseen is not None:  # A transition that was unseen at the means may be usual elsewhere.
            unseen = self._as_dense(unseen) & (matrix < _NEGLIGIBLE)
        return stationary_distribution(matrix, startprob, unseen)

    def _as_dense(self, mask: Array) -> Array:
        """A mask of the entries that `transmat` stores, as `(K, K)`."""
        if not checks.is_sparse(self.transmat):
            return mask
        dense = np.zeros(self.transmat.shape, bool)
        dense[self.transmat.tocoo().coords] = mask
        return dense

    def take_states(self, states: Array) -> Self:
        new = super().take_states(states)
        if self.separated is not None:
            new.separated = self.separated[np.ix_(states, states)]
        return new

    def count_free(self, free: Set[str]) -> dict[str, int]:
        counts = super().count_free(free)
        if COEFS.name in counts:
            n_possible = TRANSMAT.count_free(self.transmat)
            n_terms = self.transition_coefs.shape[2]
            n_terms = n_terms if self.rank is None else min(1 + self.rank, n_terms)
            counts[COEFS.name] = n_possible * n_terms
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

    def m_step(self, statistics: Statistics, free: Set[str]) -> Self:
        new = self.replace()
        if COEFS.name in free:
            moments, blocks = self._with_prior(
                statistics["moments"], statistics["departures"].blocks
            )
            estimated = self._possible()
            estimated[np.arange(len(estimated)), _references(estimated)] = False
            regression = Regression(moments, blocks, self._basis)
            new.transition_coefs = regression.m_step(
                self.transition_coefs, self._barriers(), estimated
            )
            if regression.information is not None:
                new.separated = _separated(regression.information.unbounded(), estimated)
        return new

    def _with_prior(self, moments: Array, blocks: list[Any]) -> tuple[Array, list[Any]]:
        """The prior counts as `transmat_prior` - 1 transitions seen at the mean covariates."""
        prior, possible, centre = self._prior, self._possible(), self._basis.centre
        if (prior == 1).all():
            return moments, blocks
        extra = np.zeros(possible.shape)
        stored = self.transmat.tocoo().coords if checks.is_sparse(self.transmat) else extra == 0
        extra[stored] = prior - 1
        extra *= possible
        in_lanes = np.ones((1, 1, LANES))
        block = centre[:, None] * in_lanes, extra.sum(axis=1)[:, None] * in_lanes / LANES
        return moments + extra[..., None] * np.append(1.0, centre), [*blocks, block]

    def walk(self, covariates: Array | None, uniforms: Array, path: Array) -> None:
        covariates = self._required(covariates)
        stride = _BLOCK_ENTRIES // len(self.transition_coefs) ** 2
        for begin in range(1, len(path), stride):
            matrices = self.matrices(covariates[begin : begin + stride])
            logit.walk(matrices, uniforms[begin:], path[begin - 1 :])


def _separated(unbounded: Array, estimated: Array) -> Array:
    """Where only a state's reference transition is unbounded, its others run off together."""
    own = unbounded & estimated
    together = unbounded.any(axis=1, keepdims=True) & ~own.any(axis=1, keepdims=True)
    return np.asarray(own | (estimated & together))


def _dense(matrix: Any) -> Array:
    return matrix.toarray() if checks.is_sparse(matrix) else matrix


def _references(possible: Array) -> Array:
    """The transition of each state that its others are measured against: staying, if it can."""
    return np.where(possible.diagonal(), np.arange(len(possible)), possible.argmax(axis=1))


class Departures:
    """For each row, its covariates and the expected transitions into it out of each state.

    No sum of fixed size holds what a logistic regression needs, so the rows are kept, in blocks
    of `[step, column, lane]`.
    """

    def __init__(self) -> None:
        self.blocks: list[tuple[Array, Array]] = []

    def __iadd__(self, other: "Departures") -> Self:
        self.blocks += other.blocks
        return self

    def __imul__(self, weight: float) -> Self:
        self.blocks = [(covariates, leaving * weight) for covariates, leaving in self.blocks]
        return self


class LogitLikelihoods(Likelihoods):
    """The matrices of a `VaryingChain`. Impossible transitions have an intercept of -inf."""

    def __init__(self, coefs: Array, covariates: Array) -> None:
        self.coefs, self.covariates = coefs, covariates
        self.width = covariates.shape[1]
        self.cost = len(coefs) ** 2 * (0.5 + 0.1 * self.width)
        self.n_statistics = coefs.size

    def read(self, window: Window) -> Array:
        return window.gather(self.covariates)

    def probability(self, window: Window, observed: Array, out: Array) -> bool:
        self._fill(window, observed, False, out)
        return True

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        self._fill(window, observed, True, out)

    def _fill(self, window: Window, observed: Array, in_logs: bool, out: Array) -> None:
        for begin, end in window.slices(self.cost, 0, window.n_steps):
            logit.fill_moves(self.coefs, observed[begin:end], in_logs, out[begin:end])

    def new_statistics(self) -> Statistics:
        moments = np.zeros(self.coefs.shape)
        return {"moments": moments, "departures": Departures()}

    def accumulate(self, window: Window, observed: Array, weights: Array, sums: Statistics) -> None:
        own = slice(window.begin, window.end)
        leaving = np.empty((window.end - window.begin, len(self.coefs), LANES))
        logit.add_moments(observed[own], weights[own], leaving, sums["moments"])
        sums["departures"].blocks.append((observed[own].copy(), leaving))
