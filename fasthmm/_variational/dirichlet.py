"""Dirichlet posteriors over probability vectors: the transitions, and categorical emissions."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import digamma, gammaln

from fasthmm import _engine as engine
from fasthmm._data import Dataset, checks
from fasthmm._model.part import Parameter
from fasthmm._typing import Array
from fasthmm.emissions._symbols import SymbolLikelihoods, SymbolTables
from fasthmm.emissions.categorical import Categorical
from fasthmm.transitions.constant import Transitions

_STARTING_COUNT = 100.0  # For each outcome, so that a start is taken nearly at its word.
_LEAST_COUNT = 1e-100
_LEAST_LOG = -690.0  # Its exponential is still a normal number.


class Dirichlet(NamedTuple):
    """Distributions along the last axis of `mean`, whose counts sum to `total`."""

    mean: Any
    total: Any

    @classmethod
    def of(cls, counts: Array) -> Self:
        total = np.asarray(counts.sum(axis=-1))
        return cls(counts / total[..., None], total)

    def counts(self) -> Array:
        return np.maximum(self.mean * np.asarray(self.total)[..., None], _LEAST_COUNT)

    def expected_logs(self) -> Array:
        counts = self.counts()
        return digamma(counts) - digamma(counts.sum(axis=-1, keepdims=True))

    def weights(self) -> Array:
        """exp E[log p], which sums to less than one."""
        return np.exp(np.maximum(self.expected_logs(), _LEAST_LOG))

    def divergence(self, prior: Array) -> float:
        """The Kullback-Leibler divergence from the prior, summed over the distributions."""
        counts = self.counts()
        entries = (counts - prior) * self.expected_logs() + (gammaln(prior) - gammaln(counts))
        return float(entries.sum() + (gammaln(counts.sum(-1)) - gammaln(prior.sum(-1))).sum())


def read_positive(value: Any, name: str, shape: tuple[int, ...], default: Any) -> Array:
    array = checks.broadcast(default if value is None else value, name, shape)
    checks.require_between(array, name, "finite and positive", 0.0)
    return array


def _starting_total(mean: Array, total: Array | None) -> Array:
    return np.full(mean.shape[:-1], _STARTING_COUNT * mean.shape[-1]) if total is None else total


@dataclass(eq=False)
class DirichletTransitions(Transitions):
    """The priors default to 1 / K."""

    startprob_total: Any = None
    transmat_total: Any = None

    closed_form = False

    def parameters(self) -> tuple[Parameter, ...]:
        return (
            *super().parameters(),
            Parameter("startprob_total", "s", "positive", ()),
            Parameter("transmat_total", "t", "positive"),
        )

    @property
    def _starts(self) -> Dirichlet:
        return Dirichlet(self.startprob, self.startprob_total)

    @property
    def _moves(self) -> Dirichlet:
        return Dirichlet(self.transmat, self.transmat_total)

    def prepare(self, n_states: int, covariates: Array | None) -> Self:
        shape, flat = (n_states, n_states), 1 / n_states
        checks.require_room(n_states**2, f"transitions of {n_states:,} states", "Use fewer.")
        start_prior = read_positive(self.startprob_prior, "startprob_prior", shape[:1], flat)
        prior = read_positive(self.transmat_prior, "transmat_prior", shape, flat)
        ready = self.replace(startprob_prior=start_prior, transmat_prior=prior)
        return ready.replace(_priors=(start_prior, prior.ravel()))

    def filled(self, startprob: Array, transmat: Array | None) -> Self:
        chain = super().filled(startprob, transmat)
        return chain.replace(
            startprob_total=_starting_total(chain.startprob, self.startprob_total),
            transmat_total=_starting_total(chain.transmat, self.transmat_total),
        )

    def start(self) -> Array:
        return self._starts.weights()

    def matrices(self, covariates: Array | None) -> Array:
        return self._moves.weights()

    def penalty(self) -> float:
        starts, moves = self._starts, self._moves
        return starts.divergence(self.startprob_prior) + moves.divergence(self.transmat_prior)

    def m_step(self, starts: Array, sums: engine.Statistics, free: Set[str]) -> Self:
        new = self.replace()
        if "startprob" in free:
            new.startprob, new.startprob_total = Dirichlet.of(self.startprob_prior + starts)
        if "transmat" in free:
            counts = self.transmat_prior + sums["transitions"]
            new.transmat, new.transmat_total = Dirichlet.of(counts)
        return new

    def beliefs(self) -> dict[str, Any]:
        """The prior and the posterior, by the names of the estimator's attributes."""
        return {
            "startprob_prior_": self.startprob_prior,
            "startprob_posterior_": self._starts.counts(),
            "transmat_prior_": self.transmat_prior,
            "transmat_posterior_": self._moves.counts(),
        }


@dataclass(eq=False)
class DirichletCategorical(Categorical):
    """The prior defaults to 1 / M."""

    emissionprob_total: Any = None

    closed_form = False
    _from_scratch = False
    _counts_prior: Array = field(init=False, repr=False)

    def parameters(self) -> tuple[Parameter, ...]:
        return (*super().parameters(), Parameter("emissionprob_total", "e", "positive"))

    @property
    def _symbols(self) -> Dirichlet:
        return Dirichlet(self.emissionprob, self.emissionprob_total)

    def prepare(self, n_states: int, data: Dataset) -> Self:
        given = self.emissionprob_prior
        ready = self.replace(emissionprob_prior=1.0 if given is None else given)
        ready = Categorical.prepare(ready, n_states, data)
        shape = (n_states, ready._n_seen)
        prior = read_positive(given, "emissionprob_prior", shape, 1 / shape[1])
        return ready.replace(_counts_prior=prior)

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        family = super().initialize(n_states, data, rng)
        total = _starting_total(family.emissionprob, None)
        return family.replace(emissionprob_total=total, _from_scratch=self.emissionprob is None)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A search softens the mean alone to reopen what a sample lacked, which takes counts.

        A count c near zero weighs about exp(-1 / c), so no data would ever revive it.
        """
        new = super().with_values(values)
        moved = new.emissionprob is not self.emissionprob
        if self._from_scratch and moved and new.emissionprob_total is self.emissionprob_total:
            new.emissionprob, new.emissionprob_total = Dirichlet.of(new._symbols.counts() + 1)
        return new

    def likelihoods(self, data: Dataset) -> engine.Likelihoods:
        return _LogSymbolLikelihoods(self._symbols.expected_logs(), data.values)

    def penalty(self) -> float:
        return self._symbols.divergence(self._counts_prior)

    def m_step(self, sums: engine.Statistics, free: Set[str]) -> Self:
        if "emissionprob" not in free:
            return self
        mean, total = Dirichlet.of(np.add(self._counts_prior, sums["symbols"][:-1].T, order="C"))
        return self.replace(emissionprob=mean, emissionprob_total=total)

    def beliefs(self) -> dict[str, Any]:
        counts = self._symbols.counts()
        return {"emissionprob_prior_": self._counts_prior, "emissionprob_posterior_": counts}


class _LogSymbolLikelihoods(SymbolLikelihoods):
    """A table given in logs. A count of 1 / M weighs about exp(-M), which may underflow."""

    def __init__(self, logs: Array, symbols: Array) -> None:
        super().__init__(SymbolTables(np.exp(np.maximum(logs, _LEAST_LOG))), symbols)
        self._representable = logs.min() > _LEAST_LOG
        self.tables[True] = table = np.zeros(self.tables.shape)
        table[:-1] = logs.T

    def probability(self, window: engine.Window, observed: None, out: Array) -> bool:
        return self._representable and super().probability(window, observed, out)
