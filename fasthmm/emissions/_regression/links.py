"""Regression with the log and logit links, by damped Newton steps.

A kernel in `linked_families` writes `terms[term, step, state · D + column, lane]`. Gaps, masses at
zero and weights are then the same work for all.
"""

import math
from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._simd import recordable
from fasthmm._simd.elementary import exp, log
from fasthmm._simd.jit import kernel
from fasthmm._simd.special import log_peak
from fasthmm._simd.vectors import (
    LANES,
    flush_subnormals,
    load,
    maximum,
    minimum,
    restore_mode,
    splat,
    store,
    total,
    where,
)
from fasthmm._typing import Array
from fasthmm.emissions._by_column import binomial_terms, share
from fasthmm.emissions._regression.design import Change, Design, Expansion, predict, tiles
from fasthmm.emissions._regression.response import Response

# The log-density, and its first and minus second derivative by the predictor.
DENSITY, SCORE, INFORMATION, OWN = range(4)
# "totals" has the weight of the rows that the family explains, that of the extra zeros, and then
# the weighted sums of the family's own terms.
ROWS, ZEROS = range(2)
LARGEST_LOG = 600.0


class Linked(Response):
    """The log link. `kernel` takes what `_LinkedLikelihoods.terms` gives it."""

    standard, n_terms, cost = 1.0, OWN, 1.5
    saturation = 60.0  # No count is near exp(60), and a mean of exp(-60) tells nothing.
    kernel: Any

    def link(self, means: Array) -> Array:
        return np.log(means)

    def mean(self, predictors: Array) -> Array:
        return np.exp(np.minimum(predictors, LARGEST_LOG))

    def rough_predictors(self, values: Array) -> Array:
        return np.log(values + 0.5)

    def fill(self, values: Array, features: Array) -> None:
        fill_logs(values, True, features)

    def spreads(self, family: Any) -> Array:
        """The `(K, D)` parameter that `kernel` needs beside the predictors, if any."""
        return getattr(family, self.name)

    def constants(self, family: Any, data: Dataset) -> tuple[Array, ...]:
        return (self.spreads(family),)

    def likelihoods(self, family: Any, coefficients: Array, design: Design) -> Likelihoods:
        return _LinkedLikelihoods(self, family, coefficients, design)

    def rough_likelihoods(self, family: Any, coefficients: Array, design: Design) -> Likelihoods:
        return _RoughLikelihoods(self, family, coefficients, design)

    def m_step(
        self, family: Any, coefficients: Array, sums: Statistics, free: Set[str]
    ) -> tuple[Any, Array]:
        if "coefficients" in free:
            coefficients = sums["expansion"].best(None if "rough" in sums else self.saturation)
        if "rough" in sums:
            return family, coefficients
        family = self.with_best_spreads(family, coefficients, sums, free)
        if "zero_mass" in free and family.has_zeros:
            _best_zero_mass(sums["totals"], (zero_mass := recordable.copy(family.zero_mass)))
            family = family.replace(zero_mass=zero_mass)
        return family, coefficients

    def with_best_spreads(
        self, family: Any, coefficients: Array, sums: Statistics, free: Set[str]
    ) -> Any:
        return family

    def q_function(
        self, family: Any, coefficients: Array, sums: Statistics
    ) -> tuple[float, dict[str, Array]]:
        """A lower bound, which touches where the sums were taken."""
        value, gradient = self.q_of_change(family, sums["expansion"].change_to(coefficients), sums)
        gradient["coefficients"] = sums["expansion"].by_coefficient(gradient["coefficients"])
        if not family.has_zeros:
            return value, gradient
        totals = sums["totals"]
        more, by_mass = binomial_terms(totals[ZEROS], totals[ROWS], family.zero_mass)
        return value + more, gradient | {"zero_mass": by_mass}

    def q_of_change(
        self, family: Any, change: Change, sums: Statistics
    ) -> tuple[float, dict[str, Array]]:
        return float(change.gains.sum()), {"coefficients": change.slopes}


class _Rows(NamedTuple):
    values: Array
    features: Array  # The log of each value, and then its `log_peak`.
    covariates: Array

    def at(self, steps: slice) -> "_Rows":
        return _Rows(self.values[steps], self.features[steps], self.covariates[steps])


class _LinkedLikelihoods(Likelihoods):
    def __init__(self, response: Linked, family: Any, coefficients: Array, design: Design) -> None:
        self.response, self.coefficients, self.design = response, coefficients, design
        self.spreads = response.spreads(family)
        self.constants = response.constants(family, design.data)
        self.zero_mass = family.zero_mass if family.has_zeros else None
        n_pairs, n_sums = self.spreads.size, design.n_products + design.n_slopes + 1
        self.width = 3 * design.data.n_columns + design.table.shape[1]
        self.scratch = n_sums + (response.n_terms + 1) * n_pairs
        self.cost = response.cost * (n_pairs + design.data.n_columns) + 0.1 * (n_pairs + 2) * n_sums
        self.n_statistics = n_pairs * (n_sums + response.n_terms)

    def read(self, window: Window) -> _Rows:
        values = window.gather(self.design.data.values)
        self.response.fill(values, features := window.buffer(2 * values.shape[1]))
        return _Rows(values, features, window.gather(self.design.table))

    def terms(self, window: Window, observed: _Rows, predictors: Array, n_terms: int) -> Array:
        """The densities alone, or all terms. Those need densities only for a mass at zero."""
        terms = window.take(n_terms, *predictors.shape[:2], LANES)
        wanted = n_terms == 1 or self.zero_mass is not None
        self.response.kernel(*observed[:2], *self.constants, predictors, wanted, terms)
        return terms

    def log_density(self, window: Window, observed: _Rows, out: Array) -> None:
        for steps, tile in tiles(window, 0, len(out), 2 * self.spreads.size):
            rows = observed.at(steps)
            terms = self.terms(tile, rows, predict(tile, rows.covariates, self.coefficients), 1)
            _add_columns(rows.values, self.zero_mass, terms, out[steps])

    def new_statistics(self) -> Statistics:
        return {
            "expansion": Expansion(self.coefficients, self.design, curved=True),
            "totals": recordable.zeros((self.response.n_terms, *self.spreads.shape)),
            "spreads": _AtEStep(self.spreads),
        }

    def derivatives(self, window: Window, observed: _Rows, predictors: Array) -> Array:
        return self.terms(window, observed, predictors, self.response.n_terms)

    def accumulate(self, window: Window, observed: _Rows, weights: Array, sums: Statistics) -> None:
        for steps, tile in tiles(window, window.begin, window.end, self.scratch):
            rows = observed.at(steps)
            terms = self.derivatives(tile, rows, predict(tile, rows.covariates, self.coefficients))
            _weigh(rows.values, self.zero_mass, weights[steps], terms, sums["totals"])
            sums["expansion"].add_window(tile, rows.covariates, *terms[SCORE:OWN])


class _RoughLikelihoods(_LinkedLikelihoods):
    """The usual start of a generalised linear model, which expands each row about its own value."""

    def new_statistics(self) -> Statistics:
        return super().new_statistics() | {"rough": np.zeros(())}

    def derivatives(self, window: Window, observed: _Rows, predictors: Array) -> Array:
        with np.errstate(all="ignore"):
            own = np.tile(self.response.rough_predictors(observed.values), (len(self.spreads), 1))
            terms = super().derivatives(window, observed, own)
            terms[SCORE] += terms[INFORMATION] * (own - predictors)
        return terms


class _AtEStep:
    """A statistic that tells at which parameters the others were summed."""

    def __init__(self, value: Array) -> None:
        self.value = value

    def __iadd__(self, other: Any) -> "_AtEStep":
        return self

    def __imul__(self, weight: float) -> "_AtEStep":
        return self


@kernel
def fill_logs(values: Array, with_peaks: bool, features: Array) -> None:
    size = values.shape[1]
    for t in range(len(values)):
        for d in range(size):
            store(features, log(load(values, t, d)), t, d)
            if with_peaks:
                store(features, log_peak(load(values, t, d)), t, size + d)


@kernel
def _add_columns(values: Array, zero_mass: Array | None, terms: Array, out: Array) -> None:
    size = values.shape[1]
    for k in range(out.shape[1]):
        for d in range(size):
            mass = 0.0 if zero_mass is None else load(zero_mass, k, d)
            log_rest = math.log1p(-mass)
            for t in range(len(out)):
                value = load(values, t, d)
                density = maximum(load(terms, DENSITY, t, k * size + d) + log_rest, -math.inf)
                if zero_mass is not None and mass > 0:
                    density = where(value == 0.0, log(mass + exp(density)), density)
                before = load(out, t, k) if d else splat(0.0)
                store(out, before + where(value == value, density, 0.0), t, k)


@kernel
def _weigh(
    values: Array,
    zero_mass: Array | None,
    weights: Array,
    terms: Array,
    totals: Array,
) -> None:
    """A zero counts for the family only as far as the mass at zero does not explain it."""
    mode = flush_subnormals()
    size = values.shape[1]
    for k in range(weights.shape[1]):
        for d in range(size):
            pair, mass = k * size + d, 0.0 if zero_mass is None else load(zero_mass, k, d)
            rows = zeros = splat(0.0)
            for t in range(len(values)):
                value = load(values, t, d)
                weight = where(value == value, load(weights, t, k), 0.0)
                if zero_mass is not None and mass > 0:
                    chance = (1 - mass) * exp(minimum(load(terms, DENSITY, t, pair), 0.0))
                    portion = weight / (mass + chance)
                    zeros += where(value == 0.0, portion * mass, 0.0)
                    weight = where(value == 0.0, portion * chance, weight)
                rows += weight
                store(terms, weight, DENSITY, t, pair)
            totals[ROWS, k, d] += total(rows)
            totals[ZEROS, k, d] += total(zeros)
            for term in range(SCORE, len(terms)):
                rows = splat(0.0)
                for t in range(len(values)):
                    weight = load(terms, DENSITY, t, pair)
                    weighted = where(weight > 0.0, weight * load(terms, term, t, pair), 0.0)
                    store(terms, weighted, term, t, pair)
                    rows += weighted
                if term >= OWN:
                    totals[term, k, d] += total(rows)
    restore_mode(mode)


@kernel
def _best_zero_mass(totals: Array, zero_mass: Array) -> None:
    for k in range(len(zero_mass)):
        for d in range(zero_mass.shape[1]):
            zero_mass[k, d] = share(totals[ZEROS, k, d], totals[ROWS, k, d], zero_mass[k, d])
