"""Stays whose lengths follow a count family, with a switch to another state after each."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from fasthmm._data import checks
from fasthmm._data.covariates import Covariates
from fasthmm._engine import Statistics
from fasthmm._engine.problem import LENGTHS
from fasthmm._engine.stays import StayChain
from fasthmm._kernels.stays import walk_stays
from fasthmm._model import discrete
from fasthmm._model.chain import Transitions
from fasthmm._model.emission import Emission
from fasthmm._model.part import Parameter, derived
from fasthmm._typing import Array, Values
from fasthmm.emissions import Categorical, NegativeBinomial, Poisson
from fasthmm.transitions._durations import DOUBT, Counts, Durations, Lengths, Table, rebalanced
from fasthmm.transitions._stationary import stationary_distribution
from fasthmm.transitions._stationary_m_step import LEAST_SHARE, STARTS, start_gradient
from fasthmm.transitions.constant import TRANSMAT

PREFIX = "durations."
_KINDS: dict[type, type[Durations]] = {
    Poisson: Counts,
    NegativeBinomial: Counts,
    Categorical: Table,
}
_SETTINGS = {"n_symbols", "emissionprob_prior"}  # Those of the families that mean something here.
_MOST_USUAL = 900  # Tables begin no longer than this, and grow if the data needs it.
_FIRST_LENGTH, _LEAST_FIRST_MEAN = 10.0, 0.1  # Of the stays of a start.
_LEAST_SCALE, _MOST_SCALE = 2000.0, 2e5  # See `for_sequences_of`.
_MOST_STEPS, _MOST_HALVINGS, _SMALL_GAIN = 4, 20, 1e-3


class _Q(NamedTuple):
    """The Q function, and weights w for which Σ w log p has the same gradient."""

    value: float
    switches: Array
    lengths: Lengths
    by_length: Array


@dataclass(eq=False)
class SemiMarkov(Transitions):
    """Stays that last 1 + n rows, where n follows a count family, and then switch state.

    A sequence's first stay begins at its first row, or in equilibrium if the model is
    `stationary`. Its last stay counts with the chance of lasting at least as long as was seen.

    Parameters
    ----------
    durations : Poisson, NegativeBinomial or Categorical
        The family of n, with one column. A `Categorical` is a free table. Its parameters have the
        letter "t", and names such as "durations.lambdas".
    max_duration : int, optional
        The longest stay, to which the distribution is truncated and renormalised. By default
        there is none.
    transmat : array-like of shape (K, K), optional
        The probability of switching from the row's state to the column's. The diagonal is zero.

    Examples
    --------
    >>> from fasthmm.emissions import Gaussian, Poisson
    >>> from fasthmm.transitions import SemiMarkov
    >>> X = np.tile([0] * 5 + [4] * 11, 20) + np.random.default_rng(0).normal(0, 0.5, 320)
    >>> stays = SemiMarkov(Poisson())
    >>> model = fasthmm.HMM(2, Gaussian(), transitions=stays, random_state=0).fit(X)
    >>> model.transitions_.mean_durations().round()
    array([ 5., 11.])
    """

    durations: Poisson | NegativeBinomial | Categorical
    max_duration: int | None = None
    transmat: Values = None

    closed_form, has_durations = False, True
    _most: tuple[float, float] = field(default=(math.inf, math.inf), init=False, repr=False)
    _midway: bool = field(default=False, init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        own = self._family().parameters()
        return TRANSMAT, *(each._replace(name=PREFIX + each.name, letter="t") for each in own)

    def _family(self) -> Emission:
        if type(self.durations) not in _KINDS:
            raise ValueError(
                "durations must be Poisson(), NegativeBinomial() or Categorical(), "
                f"but is {self.durations!r}"
            )
        return self.durations

    def _stays(self) -> Durations:
        return _KINDS[type(self.durations)](self.durations, self.max_duration)

    def values(self) -> dict[str, Any]:
        own = self._family().values()
        return {"transmat": self.transmat} | {PREFIX + name: own[name] for name in own}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        own = {name[len(PREFIX) :]: values[name] for name in values if name.startswith(PREFIX)}
        transmat = values.get("transmat", self.transmat)
        return self.replace(transmat=transmat, durations=self._family().with_values(own))

    def contents(self) -> list[Any]:
        return [type(self), self.max_duration, self.transmat, *self._family().contents()]

    def checked(self, n_states: int) -> Self:
        if n_states < 2:
            raise ValueError("a semi-Markov model needs at least 2 states to switch between")
        limit = self.max_duration
        limit = None if limit is None else checks.read_count(limit, "max_duration")
        try:
            family = self._checked_family(n_states, limit)
        except ValueError as error:
            raise ValueError(f"in durations: {error}") from None
        if (matrix := self.transmat) is not None:
            checks.require_room(n_states**2, f"the switches of {n_states:,} states", "Use fewer.")
            matrix = checks.read_transmat(matrix, "transmat_", n_states)
            matrix = matrix.toarray() if checks.is_sparse(matrix) else matrix
            if matrix.diagonal().any():
                state = matrix.diagonal().argmax()
                raise ValueError(
                    "transmat_ of a semi-Markov model holds the switches, so its diagonal must be "
                    f"zero, but transmat_[{state}, {state}] is {matrix[state, state]}"
                )
        return self.replace(durations=family, max_duration=limit, transmat=matrix)

    def _checked_family(self, n_states: int, limit: int | None) -> Emission:
        family: Any = self._family().checked(n_states)
        values, defaults = family.values(), type(family)().get_params()
        for name, value in family.get_params().items():
            is_own = name in _SETTINGS or (name in values and name in type(family)().values())
            if not is_own and not np.array_equal(value, defaults[name]):
                raise ValueError(f"{name} does not apply to the lengths of stays")
        if (family.n_columns() or 1) != 1:
            raise ValueError(f"there must be one column, but there are {family.n_columns()}")
        _KINDS[type(family)](family, limit).check(self._most)
        return family

    def prepare(self, n_states: int, covariates: Covariates | None) -> Self:
        checks.require_room(n_states**2, f"the switches of {n_states:,} states", "Use fewer.")
        return self

    def for_sequences_of(self, longest: int) -> Self:
        """A copy whose fit stops at stays far longer than the sequences, unless it starts there.

        A state that is never left would otherwise go on to tables of any size.
        """
        scale, (mean, dispersion) = max(longest, _LEAST_SCALE), self._stays().scales()
        most = max(4 * scale, mean), max(min(scale, _MOST_SCALE), mean * dispersion)
        return self.replace(_most=most)

    def filled(self, transmat: Array | None) -> Self:
        """From the matrix of a plain HMM: its switches, and geometric stays as far as can be."""
        if transmat is None:
            transmat = self.markov_matrix(np.full(len(self.transmat), _FIRST_LENGTH))
        others = 1 - np.eye(len(transmat))
        leaving = np.maximum((transmat * others).sum(axis=1, keepdims=True), 1 / self._most[1])
        switches = others * (transmat + DOUBT * leaving / len(others))
        switches /= switches.sum(axis=1, keepdims=True)
        means = np.maximum(1 / leaving - 1, _LEAST_FIRST_MEAN)
        part = self.replace(transmat=switches if self.transmat is None else self.transmat)
        return part.filled_like(NegativeBinomial(means, np.ones_like(means)))

    def filled_like(self, guess: NegativeBinomial) -> Self:
        """A copy whose unset durations follow `guess`."""
        unset = [name for name, value in self.durations.values().items() if value is None]
        values = self._stays().values_like(Counts(guess, self.max_duration)) if unset else {}
        family = self.durations.with_values({name: values[name] for name in unset})
        return self.replace(durations=family)

    def held_entries(self) -> dict[str, Array]:
        return self.barred_entries()

    def barred_entries(self) -> dict[str, Array]:
        own = {PREFIX + name: mask for name, mask in self._stays().barred_entries().items()}
        return {"transmat": np.eye(len(self.transmat), dtype=bool)} | own

    def count_free(self, free: Set[str]) -> dict[str, int]:
        values = self.values()
        possible = {name: values[name] * ~held for name, held in self.held_entries().items()}
        return Transitions.count_free(self.with_values(possible), free)

    def counts(self, statistics: Statistics) -> Array:
        """With the rows at which a stay went on as the diagonal."""
        lengths = statistics[LENGTHS].sum(axis=0)
        return statistics["transitions"] + np.diag((lengths * np.arange(lengths.shape[1])).sum(1))

    def midway(self) -> Self:
        return self._begun_midway()

    @derived
    def _begun_midway(self) -> Any:
        new = self.replace(_midway=True)
        return new if self._derived is None else new.lasting()

    def mean_durations(self) -> Array:
        """Compute the expected length of a stay in each state.

        Returns
        -------
        ndarray of shape (K,)
            In rows, and after any truncation.

        Examples
        --------
        >>> from fasthmm.emissions import Poisson
        >>> from fasthmm.transitions import SemiMarkov
        >>> SemiMarkov(Poisson([2, 9])).mean_durations().round(6)
        array([ 3., 10.])
        """
        return np.exp(self._for_users().log_tables(1)[2, :, 0])

    def duration_probabilities(self, longest: int) -> Array:
        """Compute the probability of each length of stay in each state.

        Parameters
        ----------
        longest : int
            The last length to give.

        Returns
        -------
        ndarray of shape (K, longest)
            Column n is the chance that a stay lasts 1 + n rows.

        Examples
        --------
        >>> from fasthmm.emissions import Poisson
        >>> from fasthmm.transitions import SemiMarkov
        >>> SemiMarkov(Poisson([1, 3]), max_duration=2).duration_probabilities(3).round(2)
        array([[0.5 , 0.5 , 0.  ],
               [0.25, 0.75, 0.  ]])
        """
        return self._for_users()._stays().probabilities(checks.read_count(longest, "longest"))

    def _for_users(self) -> Self:
        values = list(self._family().values().values())
        if any(value is None for value in values):
            raise ValueError("the durations are unset: use transitions_ of a fitted model")
        return self.checked(len(np.atleast_1d(values[0])))

    def log_tables(self, size: int) -> Array:
        """The logs of p, S and G, as `_durations` defines them."""
        with np.errstate(under="ignore"):
            return Lengths(self._stays(), size).log_tables()

    def chain(self, covariates: Array | None) -> StayChain:
        return self._stay_chain()

    @derived
    def _stay_chain(self) -> StayChain:
        stays = self._stays()
        usual = int(min(stays.usual(), _MOST_USUAL))
        limit = stays.longest()
        gains = stays.log_gains()
        return StayChain(self.transmat, self.log_tables, usual, limit, gains, self._midway)

    def markov_matrix(self, mean_durations: Array) -> Array:
        """Of the Markov chain with the same switches, and stays of these mean lengths."""
        leaving = np.minimum(1 / mean_durations, 1)
        return self.transmat * leaving[:, None] + np.diag(1 - leaving)

    @derived
    def equilibrium(self) -> Array:
        return self.long_run_shares(None, None, None)

    def long_run_shares(
        self, startprob: Array | None, unseen: Array | None, covariates: Array | None
    ) -> Array:
        matrix = self.markov_matrix(np.exp(self.log_tables(1)[2, :, 0]))
        return stationary_distribution(matrix, startprob, unseen)

    def walk(self, covariates: Array | None, uniforms: Array, path: Array) -> None:
        ages = np.zeros(1, np.int64)
        self.walk_on(ages, ages + self._midway, uniforms[None], path[None])

    def walk_on(self, ages: Array, orders: Array, uniforms: Array, paths: Array) -> None:
        """Draw `paths[:, 1:]`, given their first states, and the ages and orders of those stays."""
        oldest = int(ages.max())
        size, limit = oldest + paths.shape[1], self._stays().longest_drawn(oldest)
        logs = self.log_tables(min(size, limit or size))
        with np.errstate(invalid="ignore", under="ignore"):
            hazards = np.nan_to_num(np.exp(logs[:2] - logs[1:]), nan=1.0)
        walk_stays(hazards, self.transmat.cumsum(axis=1), ages, orders, uniforms, paths)

    def _q(self, statistics: Statistics) -> _Q:
        counts, switches = self._stays().with_prior(statistics[LENGTHS]), statistics["transitions"]
        value = discrete.q_function(self.transmat, switches, np.ones(1))[0]
        lengths = Lengths(self._stays(), counts.shape[2])
        logs = lengths.log_tables()
        value += float((counts * np.where(counts > 0, logs, 0)).sum())
        # A stay that began before the first row is divided by the mean length.
        by_mean, log_means = -statistics["midway"], logs[2, :, 0]
        value += float((by_mean * log_means).sum())
        if (starts := statistics.get(STARTS)) is not None:
            matrix = self.markov_matrix(np.exp(log_means))
            shares = stationary_distribution(matrix)
            value += float((starts * np.log(np.maximum(shares, LEAST_SHARE))).sum())
            by_log = start_gradient(matrix, starts).reshape(matrix.shape) * matrix
            np.fill_diagonal(by_log, 0)
            switches, by_mean = switches + by_log, by_mean - by_log.sum(axis=1)
        weights = lengths.completed(counts, logs)
        if by_mean.any():
            weights += by_mean[:, None] * lengths.by_length()
        return _Q(value, switches, lengths, weights)

    def q_function(self, statistics: Statistics) -> tuple[float, dict[str, Array]]:
        with np.errstate(under="ignore"):
            q = self._q(statistics)
            slopes = self._stays().gradient(q.lengths, q.by_length)
            gradient = {PREFIX + name: x for name, x in slopes.items()}
        by_switch = q.switches / np.where(self.transmat > 0, self.transmat, 1)
        return q.value, {"transmat": by_switch} | gradient

    def m_step(self, statistics: Statistics, free: Set[str]) -> Self:
        """Steps that each raise Q, since censoring and truncation leave it no closed maximum."""
        names = [name for name in self.values() if name in free]
        own = {name.removeprefix(PREFIX) for name in names}
        part, q = self, self._q(statistics)
        for _ in range(_MOST_STEPS if names else 0):
            old, before = part.values(), q.value
            proposed = part._stays().proposal(q.lengths, q.by_length, own, self._most)
            new = {PREFIX + name: value for name, value in proposed.items()}
            new["transmat"] = rebalanced(part.transmat, q.switches)
            for share in 0.5 ** np.arange(_MOST_HALVINGS):
                trial = part.with_values({n: (1 - share) * old[n] + share * new[n] for n in names})
                try:
                    found = trial._q(statistics)
                except ValueError:  # Its stays are too long for a table.
                    continue
                if found.value >= before - 1e-14 * abs(before) and math.isfinite(found.value):
                    part, q = trial, found
                    break
            if not q.value - before > _SMALL_GAIN:
                break
        return part
