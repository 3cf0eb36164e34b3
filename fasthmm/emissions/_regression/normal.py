"""Regression with the identity link: the family is that of the residuals, and has a mean of 0."""

import math
from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._kernels.dirichlet import NO_WEIGHT
from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import (
    flush_subnormals,
    load,
    maximum,
    restore_mode,
    splat,
    store,
    total,
    where,
)
from fasthmm._typing import Array
from fasthmm.emissions._normal import floors
from fasthmm.emissions._normal.density import NormalLikelihoods
from fasthmm.emissions._normal.matrices import LOG_ROOT_TWO_PI, solve, whiten
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions._regression.design import Change, Design, Expansion, predict, tiles
from fasthmm.emissions._regression.response import Response, residuals_of_one_state
from fasthmm.emissions._student.likelihoods import StudentLikelihoods
from fasthmm.emissions.gaussian import Gaussian

_CANCELLED = 1e-14  # The share of a sum of squares that is left when a step explains it all.


class Normal(Response):
    """Weighted least squares."""

    name, standard, closed_form = "means", 0.0, True

    def normal(self, family: Any) -> Gaussian:
        return family

    def link(self, means: Array) -> Array:
        return means

    def mean(self, predictors: Array) -> Array:
        return predictors

    def check_data(self, family: Any, data: Dataset) -> None:
        if data.has_missing and data.n_columns > 1 and self.normal(family).has_matrices:
            data.require(
                lambda rows: (rows == rows).all(axis=1, keepdims=True).repeat(rows.shape[1], 1),
                "rows that are whole or wholly missing, for a Regression with covariance_type="
                f"{family.covariance_type!r} ('diag' takes any gaps)",
            )

    def prepare(self, family: Any, design: Design) -> Any:
        if family.min_covar:
            return family
        # The noise about a steep line is far finer than the spacing of the values.
        rows = slice(None, None, floors.sample_stride(len(design.table)))
        values = design.data.values[rows].astype(np.float64)
        residuals = residuals_of_one_state(values, design, rows)
        return family.replace(_floor=floors.residual_floor(family._floor, values, residuals))

    def likelihoods(self, family: Any, coefficients: Array, design: Design) -> Likelihoods:
        return _ResidualLikelihoods(self.normal(family), coefficients, design)

    def m_step(
        self, family: Any, coefficients: Array, sums: Statistics, free: Set[str]
    ) -> tuple[Any, Array]:
        if "coefficients" in free:
            coefficients = sums["expansion"].best()
        moments = _moments(sums, sums["expansion"].change_to(coefficients))
        return family.m_step({"moments": moments}, free & {"covars"}), coefficients

    def q_function(
        self, family: Any, coefficients: Array, sums: Statistics
    ) -> tuple[float, dict[str, Array]]:
        expansion, normal = sums["expansion"], self.normal(family)
        change, covars = expansion.change_to(coefficients), normal.covars_by_state()
        value, gradient = family.q_function(sums | {"moments": _moments(sums, change)})
        products = expansion.by_coefficient(change.slopes)
        slopes = (
            solve(whiten(covars), products) if covars.ndim == 3 else products / covars[..., None]
        )
        return value, gradient | {"coefficients": slopes}

    def sample(self, family: Any, states: Array, means: Array, rng: np.random.Generator) -> Array:
        return family.sample(states, rng) + means


class Student(Normal):
    """Least squares in which far rows weigh less."""

    name, closed_form = "locations", False

    def normal(self, family: Any) -> Gaussian:
        return family.as_normal()

    def likelihoods(self, family: Any, coefficients: Array, design: Design) -> Likelihoods:
        normal = _ResidualLikelihoods(self.normal(family), coefficients, design)
        return StudentLikelihoods(normal, family.dofs)

    def m_step(
        self, family: Any, coefficients: Array, sums: Statistics, free: Set[str]
    ) -> tuple[Any, Array]:
        expansion = sums["expansion"]
        new = expansion.best() if "coefficients" in free else recordable.copy(coefficients)
        before, after = (
            _moments(sums, expansion.change_to(x)).scatter for x in (coefficients, new)
        )
        family = family._better_step(sums, free, family.locations, before, after, coefficients, new)
        return family, new


class _Rows(NamedTuple):
    values: Array
    covariates: Array


class _ResidualLikelihoods(NormalLikelihoods):
    """Its sums are the "expansion" of minus half the squared residuals, and their "scatter"."""

    def __init__(self, normal: Gaussian, coefficients: Array, design: Design) -> None:
        data = design.data
        super().__init__(normal.means, normal.covars_by_state(), data.values, False)
        self.has_missing, self.coefficients, self.design = data.has_missing, coefficients, design
        n_pairs = normal.means.size
        self.width += design.table.shape[1]
        self.scratch = design.n_slopes + 1 + design.n_products + 3 * n_pairs
        self.cost += 0.1 * (n_pairs + 2) * (design.n_products + design.n_slopes)
        self.n_statistics += n_pairs * (design.n_products + design.n_slopes)

    def read(self, window: Window) -> Any:
        return _Rows(window.gather(self.values), window.gather(self.design.table))

    def values_in(self, observed: Any) -> Array:
        return observed.values

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        # A diagonal has the √½ of the exponent in it already.
        factors, share = (
            (self.factors[0], 0.5) if self.full else (self.factors[0][0, ..., None], 1.0)
        )
        for steps, tile in tiles(window, 0, len(out), self.means.size):
            predictors = predict(tile, observed.covariates[steps], self.coefficients)
            _densities(observed.values[steps], factors, share, predictors, out[steps])

    def new_statistics(self) -> Statistics:
        n_states, size = self.means.shape
        return {
            "expansion": Expansion(self.coefficients, self.design, curved=False),
            "scatter": recordable.zeros((n_states, size, size if self.full else 1)),
        }

    def accumulate(
        self,
        window: Window,
        observed: Any,
        weights: Array,
        sums: Statistics,
        gap_weights: Array | None = None,
    ) -> None:
        for steps, tile in tiles(window, window.begin, window.end, self.scratch):
            values, x = observed.values[steps], observed.covariates[steps]
            scores, seen = tile.buffer(self.means.size), tile.buffer(self.means.size)
            predictors = predict(tile, x, self.coefficients)
            _weigh(values, weights[steps], predictors, scores, seen, sums["scatter"])
            sums["expansion"].add_window(tile, x, scores, seen)


@kernel
def _densities(values: Array, whiteners: Array, share: float, residuals: Array, out: Array) -> None:
    """`residuals` come in as predictors. `whiteners` are `(K, D, 1)` where they are diagonal."""
    n_states, size, width = whiteners.shape
    for k in range(n_states):
        for d in range(size):
            pair, last = k * size + d, d if width > 1 else 0
            factor = load(whiteners, k, d, last)
            peak = math.log(factor * math.sqrt(2 * share)) - LOG_ROOT_TWO_PI
            for t in range(len(out)):
                value = load(values, t, d)
                residual = value - load(residuals, t, pair)
                white = residual * factor
                if width > 1:
                    store(residuals, residual, t, pair)
                    for j in range(d):
                        white += load(residuals, t, k * size + j) * load(whiteners, k, d, j)
                density = maximum(peak - share * white * white, -math.inf)  # Overflow gives NaN.
                before = load(out, t, k) if d else splat(0.0)
                store(out, before + where(value == value, density, 0.0), t, k)


@kernel
def _weigh(
    values: Array, weights: Array, residuals: Array, scores: Array, seen: Array, scatter: Array
) -> None:
    """`residuals` come in as predictors. Only the lower triangle of `scatter` is added to."""
    mode = flush_subnormals()
    n_states, size, width = scatter.shape
    for k in range(n_states):
        for d in range(size):
            pair, squares = k * size + d, splat(0.0)
            for t in range(len(values)):
                value = load(values, t, d)
                weight = where(value == value, load(weights, t, k), 0.0)
                residual = where(weight > 0.0, value - load(residuals, t, pair), 0.0)
                store(residuals, residual, t, pair)
                store(scores, weight * residual, t, pair)
                store(seen, weight, t, pair)
                squares += weight * residual * residual
            scatter[k, d, d if width > 1 else 0] += total(squares)
            for j in range(d if width > 1 else 0):
                products = splat(0.0)
                for t in range(len(values)):
                    products += load(scores, t, pair) * load(residuals, t, k * size + j)
                scatter[k, d, j] += total(products)
    restore_mode(mode)


def _moments(sums: Statistics, change: Change) -> Moments:
    """Those of the residuals after a change of the coefficients, about 0."""
    expansion, old = sums["expansion"], sums["scatter"]
    count, scatter = np.empty(old.shape[:2]), np.empty(old.shape)
    _move_scatter(expansion.gradient, expansion.information, *change[:2], old, count, scatter)
    return Moments.of(count, np.zeros(count.shape), scatter)


@kernel
def _move_scatter(
    gradient: Array,
    information: Array,
    steps: Array,
    slopes: Array,
    old: Array,
    count: Array,
    scatter: Array,
) -> None:
    """`gradient` and `slopes` are the regressors' products with the old and the new residuals."""
    n_states, size, width = old.shape
    for k in range(n_states):
        for d in range(size):
            pair, last = k * size + d, d if width > 1 else 0
            count[k, d] = information[pair, 0] if information[pair, 0] > NO_WEIGHT else 0.0
            for j in range(last + 1):
                other, value = pair - last + j, old[k, d, j]
                for i in range(steps.shape[1]):
                    value -= steps[pair, i] * slopes[other, i] + steps[other, i] * gradient[pair, i]
                if j < last:
                    scatter[k, d, j] = scatter[k, j, d] = value
                else:
                    scatter[k, d, j] = maximum(value, _CANCELLED * old[k, d, j])
