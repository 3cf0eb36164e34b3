"""Emission families whose densities and draws come from an estimator's hooks."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, Schema, checks
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._hmmlearn import tables
from fasthmm._hmmlearn.tables import Replaced
from fasthmm._model.emission import ColumnGroup, Emission
from fasthmm._model.part import Parameter
from fasthmm._typing import Array


@dataclass(eq=False)
class Opaque(Emission):
    """The family of a `BaseHMM` subclass, of whose parameters the library knows nothing."""

    width: int | None = None

    closed_form, takes_labels = False, True

    def parameters(self) -> tuple[Parameter, ...]:
        return ()

    def n_columns(self) -> int | None:
        return self.width

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return _Nothing()

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        return self


class _Nothing(Likelihoods):
    def log_density(self, window: Any, observed: None, out: Array) -> None:
        out.fill(0.0)


def refuse_regression(family: Emission) -> None:
    if family.covariate_keys():
        raise ValueError(
            "hooks for emissions or EM steps see no covariates, which Regression needs"
        )


def rows_for_hooks(family: Emission, data: Dataset) -> Array:
    """The data, with counts and symbols as integers that can index."""
    whole = family.discrete and not data.has_missing
    return data.values.astype(np.int64, copy=False) if whole else data.values


@dataclass(eq=False)
class Overridden(Emission):
    """`family`, but for the densities of a sequence and for single draws, where they are given."""

    family: Emission
    n_states: int
    densities: Callable[[Array], Any] | None
    draw: Callable[..., Any] | None

    def __post_init__(self) -> None:
        refuse_regression(self.family)
        tables.refuse_state_lags(self.family)
        self.discrete, self.n_lags = self.family.discrete, self.family.n_lags
        self.takes_labels = self.family.takes_labels

    def parameters(self) -> tuple[Parameter, ...]:
        return self.family.parameters()

    def values(self) -> dict[str, Any]:
        return self.family.values()

    def count_free(self, free: Set[str]) -> dict[str, int]:
        return self.family.count_free(free)

    def n_columns(self) -> int | None:
        return self.family.n_columns()

    def column_groups(self, data: Dataset | None = None) -> list[ColumnGroup]:
        """Densities from a hook need not factor as the family's do."""
        return (
            self.family.column_groups(data)
            if self.densities is None
            else super().column_groups(data)
        )

    def unwrapped(self) -> Emission:
        return self.family.unwrapped()

    def read(self, X: Any, lengths: Any, schema: Schema | None, n_jobs: int | None = 1) -> Dataset:
        return self.family.read(X, lengths, schema, n_jobs)

    def check_data(self, data: Dataset) -> None:
        self.family.check_data(data)

    def table(self, data: Dataset) -> Array:
        assert self.densities is not None
        rows, table = rows_for_hooks(self.family, data), np.empty((data.n_rows, self.n_states))
        for sequence, (begin, end) in enumerate(pairwise(data.bounds.tolist())):
            part = self.densities(rows[begin:end])
            if np.shape(part) != (shape := (end - begin, self.n_states)):
                raise ValueError(
                    f"the emission hook must return the shape (rows, n_components) = {shape}, "
                    f"but returned {np.shape(part)} for sequence {sequence}"
                )
            table[begin:end] = part
        return checks.read_log_densities(table, "the emission hook's log-likelihood", self.n_states)

    def check_streamed(self, data: Dataset) -> None:
        if self.densities is not None:
            twice = Dataset(data.values[[0, 0]], np.array([0, 2]), data.schema, data.origin)
            first, second = self.table(twice)
            if not np.allclose(first, second, rtol=1e-12, atol=0):
                raise ValueError(
                    "the emission hook depends on earlier rows or on a row's position, and a "
                    "stream shows it only the new rows; use filter"
                )

    def likelihoods(self, data: Dataset) -> Likelihoods:
        likelihoods = self.family.likelihoods(data)
        return likelihoods if self.densities is None else Replaced(likelihoods, self.table(data))

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        if self.draw is None:
            return self.family.sample(states, rng)
        if not len(states):
            return np.empty((0, self.n_columns() or 0))
        source = np.random.RandomState(rng.bit_generator)
        return np.array([np.ravel(self.draw(k, random_state=source)) for k in states.tolist()])

    def mean(self) -> Array:
        raise ValueError("hooks do not say what the mean of their emissions is")

    def cdf(self, values: Array) -> Array:
        raise ValueError("hooks do not say what the distribution function of their emissions is")
