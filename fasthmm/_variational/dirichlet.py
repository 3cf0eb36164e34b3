"""Dirichlet posteriors over probability vectors: start, transitions and symbols."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import Dataset, checks
from fasthmm._data.covariates import Covariates
from fasthmm._model.chain import Transitions
from fasthmm._model.part import Parameter, Part
from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._simd.special import digamma_gap
from fasthmm._typing import Array
from fasthmm.emissions._symbols import SymbolLikelihoods, SymbolTables
from fasthmm.emissions.categorical import Categorical
from fasthmm.transitions.constant import TRANSMAT, Constant
from fasthmm.transitions.start import STARTPROB, FreeStart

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

    @classmethod
    def after(cls, prior: Array, counts: Array) -> Self:
        """The posterior that a prior and expected counts give."""
        if counts.shape != prior.shape:  # They may have come from a subclass's hooks.
            raise ValueError(f"the counts have shape {counts.shape}, but their prior {prior.shape}")
        mean, total = np.empty(prior.shape), np.empty(prior.shape[:-1])
        _update(_rows(prior), _rows(counts), _rows(mean), total.reshape(-1))
        return cls(mean, total)

    def expectations(self) -> tuple[Array, Array, bool]:
        """E[log p], its exponential, and whether that is nowhere too small to be represented."""
        logs, weights = np.empty((2, *self.mean.shape))
        fits = _expect(_rows(self.mean), np.ravel(self.total), _rows(logs), _rows(weights))
        return logs, weights, fits

    def weights(self) -> Array:
        """exp E[log p], which sums to less than one."""
        return self.expectations()[1]

    def divergence(self, prior: Array) -> float:
        """The Kullback-Leibler divergence from the prior, summed over the distributions."""
        if self.mean.shape != prior.shape:
            raise ValueError(
                f"a posterior has shape {self.mean.shape}, but its prior {prior.shape}"
            )
        _divergence(_rows(self.mean), np.ravel(self.total), _rows(prior), out := np.empty(1))
        return recordable.as_float(out)


def _rows(array: Array) -> Array:
    return np.ascontiguousarray(array, np.float64).reshape(-1, array.shape[-1])


@kernel
def digamma(x: float) -> float:
    return math.log(x) - digamma_gap(x)


@kernel
def _update(prior: Array, counts: Array, mean: Array, total: Array) -> None:
    for i in range(len(mean)):
        total[i] = 0.0
        for j in range(mean.shape[1]):
            total[i] += prior[i, j] + counts[i, j]
        for j in range(mean.shape[1]):
            mean[i, j] = (prior[i, j] + counts[i, j]) / total[i]


@kernel
def _expect(mean: Array, total: Array, logs: Array, weights: Array) -> bool:
    fits = True
    for i in range(len(mean)):
        whole = 0.0
        for j in range(mean.shape[1]):
            count = mean[i, j] * total[i]
            count = count if count > _LEAST_COUNT else _LEAST_COUNT
            logs[i, j], whole = digamma(count), whole + count
        of_whole = digamma(whole)
        for j in range(mean.shape[1]):
            logs[i, j] -= of_whole
            fits &= logs[i, j] > _LEAST_LOG
            weights[i, j] = math.exp(logs[i, j] if logs[i, j] > _LEAST_LOG else _LEAST_LOG)
    return fits


@kernel
def _divergence(mean: Array, total: Array, prior: Array, out: Array) -> None:
    out[0] = 0.0
    for i in range(len(mean)):
        whole = before = entries = 0.0
        for j in range(mean.shape[1]):
            count = mean[i, j] * total[i]
            whole += count if count > _LEAST_COUNT else _LEAST_COUNT
            before += prior[i, j]
        of_whole = digamma(whole)
        for j in range(mean.shape[1]):
            count = mean[i, j] * total[i]
            count = count if count > _LEAST_COUNT else _LEAST_COUNT
            gap = math.lgamma(prior[i, j]) - math.lgamma(count)
            entries += (count - prior[i, j]) * (digamma(count) - of_whole) + gap
        out[0] += entries + (math.lgamma(whole) - math.lgamma(before))


def read_positive(value: Any, name: str, shape: tuple[int, ...], default: Any) -> Array:
    array = checks.broadcast(default if value is None else value, name, shape)
    checks.require_between(array, name, "finite and positive", 0.0)
    return array


def _attributes(name: str, mean: Array, prior: Array, posterior: Array) -> dict[str, Any]:
    return {name: mean, name + "_prior": prior, name + "_posterior": posterior}


def _starting_total(mean: Array, total: Array | None) -> Array:
    return np.full(mean.shape[:-1], _STARTING_COUNT * mean.shape[-1]) if total is None else total


@dataclass(eq=False)
class DirichletStart(FreeStart):
    """The prior defaults to 1 / K."""

    startprob_total: Any = None

    closed_form, is_recordable = False, True

    def parameters(self) -> tuple[Parameter, ...]:
        return STARTPROB, Parameter("startprob_total", "s", "positive", ())

    @property
    def _posterior(self) -> Dirichlet:
        return Dirichlet(self.startprob, self.startprob_total)

    def prepare(self, n_states: int, covariates: Covariates | None) -> Self:
        prior = read_positive(self.startprob_prior, "startprob_prior", (n_states,), 1 / n_states)
        return self.replace(startprob_prior=prior, _prior=prior)

    def filled(self, n_states: int) -> Self:
        new = super().filled(n_states)
        return new.replace(startprob_total=_starting_total(new.startprob, self.startprob_total))

    def weights(self, transitions: Transitions) -> Array:
        return self._posterior.weights()

    q_function: ClassVar[Any] = Part.q_function  # Its M-step maximises no likelihood.

    def penalty(self) -> float:
        return self._posterior.divergence(self.startprob_prior)

    def m_step(self, starts: Array, free: Set[str]) -> Self:
        if "startprob" not in free:
            return self
        mean, total = Dirichlet.after(self.startprob_prior, starts)
        return self.replace(startprob=mean, startprob_total=total)

    def attributes(self) -> dict[str, Any]:
        counts = self._posterior.counts()
        return _attributes("startprob", self.startprob, self.startprob_prior, counts)


@dataclass(eq=False)
class DirichletTransitions(Constant):
    """The prior defaults to 1 / K."""

    transmat_total: Any = None

    closed_form, is_recordable = False, True

    def parameters(self) -> tuple[Parameter, ...]:
        return TRANSMAT, Parameter("transmat_total", "t", "positive")

    @property
    def _posterior(self) -> Dirichlet:
        return Dirichlet(self.transmat, self.transmat_total)

    def prepare(self, n_states: int, covariates: Covariates | None) -> Self:
        shape = (n_states, n_states)
        checks.require_room(n_states**2, f"transitions of {n_states:,} states", "Use fewer.")
        prior = read_positive(self.transmat_prior, "transmat_prior", shape, 1 / n_states)
        return self.replace(transmat_prior=prior, _prior=prior.ravel())

    def filled(self, transmat: Array | None) -> Self:
        new = super().filled(transmat)
        return new.replace(transmat_total=_starting_total(new.transmat, self.transmat_total))

    def matrices(self, covariates: Array | None) -> Array:
        return self._posterior.weights()

    q_function: ClassVar[Any] = Part.q_function  # Its M-step maximises no likelihood.

    def penalty(self) -> float:
        return self._posterior.divergence(self.transmat_prior)

    def m_step(self, statistics: engine.Statistics, free: Set[str]) -> Self:
        if "transmat" not in free:
            return self
        mean, total = Dirichlet.after(self.transmat_prior, statistics["transitions"])
        return self.replace(transmat=mean, transmat_total=total)

    def attributes(self) -> dict[str, Any]:
        counts = self._posterior.counts()
        return _attributes("transmat", self.transmat, self.transmat_prior, counts)


@dataclass(eq=False)
class DirichletCategorical(Categorical):
    """The prior defaults to 1 / M."""

    emissionprob_total: Any = None

    closed_form, is_recordable = False, True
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
        return _LogSymbolLikelihoods(*self._symbols.expectations(), data.values)

    q_function: ClassVar[Any] = Part.q_function  # Its M-step maximises no likelihood.

    def penalty(self) -> float:
        return self._symbols.divergence(self._counts_prior)

    def m_step(self, sums: engine.Statistics, free: Set[str]) -> Self:
        if "emissionprob" not in free:
            return self
        counts = recordable.rearranged(sums["symbols"], lambda each: each[:-1].T)
        mean, total = Dirichlet.after(self._counts_prior, counts)
        return self.replace(emissionprob=mean, emissionprob_total=total)

    def attributes(self) -> dict[str, Any]:
        counts = self._symbols.counts()
        return _attributes("emissionprob", self.emissionprob, self._counts_prior, counts)


class _LogSymbolLikelihoods(SymbolLikelihoods):
    """A table given in logs. A count of 1 / M weighs about exp(-M), which may underflow."""

    def __init__(self, logs: Array, weights: Array, representable: bool, symbols: Array) -> None:
        super().__init__(SymbolTables(weights), symbols)
        self._representable = representable
        self.tables[True] = table = np.zeros(self.tables.shape)
        recordable.assign(table[:-1], recordable.rearranged(logs, np.transpose))

    def probability(self, window: engine.Window, observed: None, out: Array) -> bool:
        return self._representable and super().probability(window, observed, out)
