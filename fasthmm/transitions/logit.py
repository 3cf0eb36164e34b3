"""Transitions that depend on covariates through a multinomial logit."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._data.covariates import (
    Columns,
    CovariateReader,
    Covariates,
    read_keys,
    transition_inputs,
)
from fasthmm._data.dataset import row_slices
from fasthmm._engine import Statistics
from fasthmm._model.basis import Basis
from fasthmm._model.chain import Transitions
from fasthmm._model.first_rows import FIRST_STATES
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._typing import Array, ArrayLike
from fasthmm.transitions import _by_row
from fasthmm.transitions._equilibria import Equilibria
from fasthmm.transitions._logit_chain import LogitChain, LogitMatrices
from fasthmm.transitions._logit_m_step import LogitRegression
from fasthmm.transitions._stationary import closed_classes, stationary_distribution, without_zeros
from fasthmm.transitions.constant import TRANSMAT, Constant

COEFS = Parameter("transition_coefs", "t", "real", (0, 1))
MOST_STATES = 256  # Every step has a dense matrix of its own.
_MOST_HALVINGS, _ROUNDING = 30, 1e-14
_NEGLIGIBLE = 1e-4  # The most that the chance of an unseen transition may be at other covariates.


@dataclass(eq=False, init=False)
class Logit(Constant):
    """Transitions that depend on covariates, through a multinomial logit.

    The transition from i to j into row t has odds against staying of
    `exp(transition_coefs[i, j] @ [1, *covariates[t]])`.

    Parameters
    ----------
    on : sequence of str or int, optional
        The columns of `covariates`, by name or position. By default, all that no family names.
    transition_coefs : array-like of shape (K, K, 1 + C), optional
        The intercepts and slopes, which are zero on the diagonal. A categorical column has a slope
        for each level but its first.
    transmat : array-like or sparse array of shape (K, K), optional
        Its zeros are impossible transitions, and it starts unset intercepts. A fit leaves in it the
        matrix at the mean covariates.

    Attributes
    ----------
    terms : tuple of str
        What the slopes of the fit stand for, such as "wind" and "site[north]".
    rank : int
        How many of those were neither constant nor collinear.
    separated : ndarray of shape (K, K)
        True for the transitions whose coefficients the fit's data did not bound.

    Examples
    --------
    >>> from fasthmm.transitions import Logit
    >>> logit = Logit(on=["wind"], transition_coefs=[[[0, 0], [-2, 1]], [[0, 0], [0, 0]]])
    >>> fasthmm.HMM(2, transitions=logit).get_stationary_distribution({"wind": 2.0, "rain": 7})
    array([0.5, 0.5])
    """

    on: Sequence[str | int] | None = None
    transition_coefs: Any = None
    rank: int | None = field(default=None, init=False, repr=False)
    separated: Array | None = field(default=None, init=False, repr=False)

    closed_form, is_recordable = False, True
    _basis: Basis = field(init=False, repr=False)
    # The coefficients that a short step led to, and the regression of that step.
    _last_step: tuple[Array, LogitRegression] | None = field(default=None, init=False, repr=False)

    def __init__(
        self,
        on: Sequence[str | int] | None = None,
        transition_coefs: ArrayLike | None = None,
        transmat: ArrayLike | None = None,
    ) -> None:
        self.on, self.transition_coefs, self.transmat = on, transition_coefs, transmat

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

    def covariate_keys(self) -> tuple[str | int, ...]:
        return () if self.on is None else read_keys(self.on, "on")

    @property
    def takes_unnamed(self) -> bool:  # type: ignore[override]
        return self.on is None

    def read(self, reader: CovariateReader) -> Columns:
        if not (keys := reader.unnamed() if self.on is None else self.covariate_keys()):
            raise ValueError("Logit has no covariates: name its columns in `on`")
        return reader.numbers(keys, "arrivals")

    def refers_to_covariates(self) -> bool:
        return self.transition_coefs is not None

    def structured(self, n_states: int) -> Self:
        new = super().structured(n_states)
        if new.transmat is None and new.transition_coefs is not None:
            return new.replace(transmat=np.full((n_states, n_states), 1 / n_states))
        return new

    def prepare(self, n_states: int, covariates: Covariates | None) -> Self:
        inputs = self._required(transition_inputs(covariates))
        assert covariates is not None
        new = super().prepare(n_states, covariates)
        if (least := new._prior.min()) < 1:
            raise ValueError(f"with covariates transmat_prior must be 1 or more, but has {least}")
        basis, terms = Basis.of(inputs), covariates.transition_names
        return new.replace(terms=terms, rank=int(basis.varying.sum()), _basis=basis)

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

    def last_axes(self) -> dict[str, Any]:
        return {} if self.terms is None else {COEFS.name: ("intercept", *self.terms)}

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
        transmat: Any = self.transmat
        if not checks.is_sparse(transmat):
            return mask
        dense = np.zeros(transmat.shape, bool)
        dense[transmat.tocoo().coords] = mask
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

    def held_entries(self) -> dict[str, Array]:
        held = np.broadcast_to(~self._estimated()[..., None], self.transition_coefs.shape)
        return {TRANSMAT.name: np.ones(self._stored()[0].shape, bool), COEFS.name: held}

    def unbounded_entries(self) -> dict[str, Array]:
        if self.separated is None:
            return {}
        return {COEFS.name: np.broadcast_to(self.separated[..., None], self.transition_coefs.shape)}

    def _estimated(self) -> Array:
        """The transitions that have coefficients of their own."""
        estimated = self._possible()
        estimated[np.arange(len(estimated)), _references(estimated)] = False
        return estimated

    def attributes(self) -> dict[str, Any]:
        """`transmat` is the matrix at the mean covariates, with zeros only where it had them."""
        if not hasattr(self, "_basis"):  # Outside a fit, `transmat` is that already.
            return self.values()
        typical = self.matrices(self._basis.centre[None])[0]
        matrix = np.where(self._possible(), np.maximum(typical, 1e-300), 0.0)
        if checks.is_sparse(self.transmat):
            matrix = type(self.transmat)(matrix)
        return self.values() | {"transmat": matrix}

    def fitted(self) -> Self:
        return super().fitted().replace(transmat=self.attributes()["transmat"])

    def _possible(self) -> Array:
        return _dense(self.transmat) > 0

    def _barred(self) -> Array:
        """The coefficients, with an intercept of -inf for each impossible transition."""
        recordable.rely_on_zeros(self._stored()[0])
        if (possible := self._possible()).all():
            return self.transition_coefs
        coefs = recordable.copy(self.transition_coefs)
        barriers = np.zeros(self.transition_coefs.shape)
        barriers[~possible, 0] = -np.inf
        recordable.add(coefs, barriers)
        return coefs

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
        covariates = self._required(covariates)
        return LogitMatrices(self._barred(), covariates).stacked()

    def chain(self, covariates: Array | None) -> engine.Chain:
        covariates = self._required(covariates)
        return LogitChain(self._barred(), covariates, getattr(self, "_basis", None))

    def equilibrium(self) -> Array:
        """At the mean covariates of the fit."""
        return stationary_distribution(self.attributes()["transmat"])

    def equilibria(self, covariates: Array) -> Array:
        possible = self._possible()
        if not possible.all() and closed_classes(without_zeros(1.0 * possible)).any():
            raise ValueError(
                "with covariates and stationary=True every state must lead to every other, but the "
                "zeros of transmat_ rule that out"
            )
        return np.concatenate([each.shares for _, each in self._equilibria(covariates)])

    def _equilibria(self, covariates: Array) -> Iterator[tuple[slice, Equilibria]]:
        for rows in row_slices(len(covariates), len(self.transition_coefs) ** 2):
            yield rows, Equilibria(self.matrices(covariates[rows]))

    def _start_term(self, statistics: Statistics) -> tuple[float, Array]:
        """What stationary starts add to Q, and its gradient in the basis's terms."""
        value, gradient = 0.0, np.zeros(self.transition_coefs.shape)
        if FIRST_STATES not in statistics or not (blocks := statistics[FIRST_STATES].blocks):
            return value, gradient
        covariates, weights = map(np.concatenate, zip(*blocks, strict=True))
        weights = weights.reshape(len(weights), len(gradient), -1).sum(axis=2)  # Over substates.
        whitened = np.einsum("sc,cz->sz", covariates - self._basis.centre, self._basis.whiten)
        terms = np.column_stack([np.ones(len(whitened)), whitened])
        for rows, equilibria in self._equilibria(covariates):
            own, by_logit = equilibria.q_function(weights[rows])
            value += own
            gradient += np.einsum("sij,sz->ijz", by_logit, terms[rows])
        return value, gradient

    def _stationary_step(self, statistics: Statistics) -> Self:
        """Newton's step with the start's term taken as linear, and halved until Q gains."""
        value, gradient = self._start_term(statistics)
        value += self._regression(statistics).q_function()[0]
        moments = statistics["moments"] + np.concatenate([gradient, gradient], axis=1)
        coefs = self.transition_coefs.copy()
        regression = self._regression(statistics | {"moments": moments})
        regression.step(_references(self._possible()), coefs)
        for _ in range(_MOST_HALVINGS):
            new = self.replace(transition_coefs=coefs, separated=None, _last_step=None)
            if new.q_function(statistics)[0] >= value - _ROUNDING * abs(value):
                return new
            coefs = (coefs + self.transition_coefs) / 2
        return self

    def m_step(self, statistics: Statistics, free: Set[str]) -> Self:
        """One Newton step. The `statistics` must come from an E-step at these coefficients."""
        if COEFS.name not in free:
            return self
        if FIRST_STATES in statistics:
            return self._stationary_step(statistics)
        regression, coefs = self._regression(statistics), recordable.copy(self.transition_coefs)
        is_short = regression.step(_references(self._possible()), coefs)
        regression.blocks = []  # They grow with the data.
        last_step = (coefs.copy(), regression) if is_short else None
        return self.replace(transition_coefs=coefs, separated=None, _last_step=last_step)

    def q_function(self, statistics: Statistics) -> tuple[float, dict[str, Array]]:
        value, gradient = self._regression(statistics).q_function()
        if FIRST_STATES in statistics:
            more, whitened = self._start_term(statistics)
            value, gradient = value + more, gradient + self._basis.plain_gradient(whitened)
        return value, {TRANSMAT.name: np.zeros(self._stored()[0].shape), COEFS.name: gradient}

    def counts(self, statistics: Statistics) -> Array:
        return recordable.rearranged(statistics["moments"], lambda sums: sums[:, : len(sums), 0])

    def concluded(self, expect: Callable[[], Statistics], free: Set[str]) -> Self:
        """With `separated` set. The information before a last, short step spares an E-step."""
        if COEFS.name not in free:
            return self
        if self._last_step and np.array_equal(self._last_step[0], self.transition_coefs):
            regression = self._last_step[1]
        else:
            regression = self._regression(expect())
        return self.replace(
            separated=_separated(regression.unbounded(), self._estimated()), _last_step=None
        )

    def _regression(self, statistics: Statistics) -> LogitRegression:
        """The prior counts as `transmat_prior` - 1 transitions seen at the mean covariates."""
        extra = None
        if (self._prior != 1).any():
            transmat: Any = self.transmat
            extra = np.zeros(transmat.shape)
            stored = transmat.tocoo().coords if checks.is_sparse(transmat) else extra == 0
            extra[stored] = self._prior - 1
            extra *= self._possible()
        return LogitRegression(self._barred(), self._basis, statistics, extra)

    def walk(self, covariates: Array | None, uniforms: Array, path: Array) -> None:
        n_states = len(self.transition_coefs)
        _by_row.walk(self.matrices, n_states, self._required(covariates), uniforms, path)


def by_default(transitions: Transitions, has_covariates: bool) -> Transitions:
    """The model of an estimator that names none: `transitions`, with or without covariates."""
    kind = Logit if has_covariates else Constant
    if type(transitions) is kind or not isinstance(transitions, Constant):
        return transitions
    new = kind(transmat=transitions.transmat)
    return new.under(transitions.transmat_prior, transitions.max_jump)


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
