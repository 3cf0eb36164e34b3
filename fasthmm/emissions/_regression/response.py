"""What `Regression` needs to know of the family within it."""

from collections.abc import Set
from typing import Any

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics
from fasthmm._typing import Array
from fasthmm.emissions._regression.design import Design

_NEARBY_ROWS = 7  # Over which `local_slopes` judges.
_MOST_SLOPES = 16


class Response:
    """The link and the steps of one kind of family. A `family` has `standard` for its means."""

    name: str  # Of the parameter that the coefficients replace.
    standard: float  # The mean where the linear predictor is 0.
    closed_form = False

    def link(self, means: Array) -> Array:
        raise NotImplementedError

    def mean(self, predictors: Array) -> Array:
        """The inverse of `link`."""
        raise NotImplementedError

    def rough_predictors(self, values: Array) -> Array:
        """For each value, a finite predictor whose mean is near it. NaN stays NaN."""
        return self.link(values)

    def with_means(self, family: Any, means: Array) -> Any:
        """The plain family for these means, which may have a leading axis of rows."""
        return family.replace(**{self.name: means})

    def standardised(self, plain: Any) -> Any:
        """The reverse of `with_means`."""
        return plain

    def check_data(self, family: Any, data: Dataset) -> None:
        """Refuse what the plain family would take, and a regression cannot."""

    def prepare(self, family: Any, design: Design) -> Any:
        """Adjust what the plain family has prepared."""
        return family

    def likelihoods(self, family: Any, coefficients: Array, design: Design) -> Likelihoods:
        raise NotImplementedError

    def rough_likelihoods(self, family: Any, coefficients: Array, design: Design) -> Likelihoods:
        """Its sums lead to good coefficients in one step, however poor these are."""
        return self.likelihoods(family, coefficients, design)

    def m_step(
        self, family: Any, coefficients: Array, sums: Statistics, free: Set[str]
    ) -> tuple[Any, Array]:
        raise NotImplementedError

    def q_function(
        self, family: Any, coefficients: Array, sums: Statistics
    ) -> tuple[float, dict[str, Array]]:
        raise NotImplementedError

    def sample(self, family: Any, states: Array, means: Array, rng: np.random.Generator) -> Array:
        """One draw for each row of `means`."""
        by_row = self.with_means(family.take_states(states), means)
        return by_row.sample(np.arange(len(states)), rng)


def residuals_of_one_state(values: Array, design: Design, rows: slice) -> Array:
    """Of least squares on `rows` of the design, where `values` are on the scale of the link."""
    regressors = design.regressors(rows)
    residuals = values - design.table[rows, design.n_slopes :].sum(axis=1, keepdims=True)
    for column in residuals.T:
        seen = np.ascontiguousarray(regressors[column == column].T)
        products = (
            np.einsum("it,jt->ij", seen, seen),
            np.einsum("it,t->i", seen, column[column == column]),
        )
        column -= np.einsum("ti,i->t", regressors, np.linalg.lstsq(*products, rcond=None)[0])
    return residuals


def local_slopes(residuals: Array, design: Design) -> Array:
    """The slopes of the residuals on each regressor, over the rows around each row."""
    from scipy.ndimage import uniform_filter1d

    regressors = design.regressors(slice(None))[:, None, 1:]
    seen = (residuals == residuals)[:, :, None]
    products = np.where(seen, residuals[:, :, None] * regressors, 0.0)
    squares = seen * regressors**2 + (regressors**2).mean(axis=0) / _NEARBY_ROWS
    top, bottom = (
        uniform_filter1d(each.reshape(len(each), -1), _NEARBY_ROWS, axis=0)
        for each in (products, squares)
    )
    slopes = top / np.maximum(bottom, 1e-300)
    # Of many, those that vary most are the likeliest to differ by state.
    return slopes[:, np.argsort(-slopes.std(axis=0), kind="stable")[:_MOST_SLOPES]]
