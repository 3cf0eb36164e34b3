"""Regression with the log and logit links, by damped Newton steps.

A kernel for each family writes `terms[term, step, state · D + column, lane]`. Gaps, masses at zero
and weights are then the same work for all.
"""

import math
from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._simd import recordable
from fasthmm._simd.elementary import exp, log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.rows import indices, take
from fasthmm._simd.special import deviance, digamma_rest, log_peak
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
from fasthmm.emissions import gamma
from fasthmm.emissions._by_column import LEAST_WEIGHT, log_terms, share
from fasthmm.emissions._linear import Spread
from fasthmm.emissions._regression.design import Change, Design, Expansion, predict, tiles
from fasthmm.emissions._regression.response import Response
from fasthmm.emissions._zeros import WithZeroMass
from fasthmm.emissions.negative_binomial import LEAST_DISPERSION, binomial_misfit

# The log-density, and its first and minus second derivative by the predictor.
_DENSITY, _SCORE, _INFORMATION, _OWN = range(4)
# "totals" has the weight of the rows that the family explains, that of the extra zeros, and then
# the weighted sums of the family's own terms.
_ROWS, _ZEROS, _DIVERGENCE = 0, 1, _OWN
_SLOPE, _CURVATURE, _SQUARE, _CUBE = range(_OWN, _OWN + 4)
_LARGEST_LOG = 600.0
_LARGEST_DISPERSION, _LARGEST_TABLE = 1e12, 2**18
_LARGEST_CURVED_SIZE = 1e8  # Above it, the observed information has fewer digits than the expected.


class Linked(Response):
    """The log link. `kernel` takes what `_LinkedLikelihoods.terms` gives it."""

    standard, n_terms, cost = 1.0, _OWN, 1.5
    saturation = 60.0  # No count is near exp(60), and a mean of exp(-60) tells nothing.
    kernel: Any

    def link(self, means: Array) -> Array:
        return np.log(means)

    def mean(self, predictors: Array) -> Array:
        return np.exp(np.minimum(predictors, _LARGEST_LOG))

    def rough_predictors(self, values: Array) -> Array:
        return np.log(values + 0.5)

    def fill(self, values: Array, features: Array) -> None:
        _fill(values, True, features)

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
        if "zero_mass" in free and _has_zeros(family):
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
        if not _has_zeros(family):
            return value, gradient
        zeros, up = log_terms(sums["totals"][_ZEROS], family.zero_mass)
        others, down = log_terms(sums["totals"][_ROWS], 1 - family.zero_mass)
        return value + zeros + others, gradient | {"zero_mass": up - down}

    def q_of_change(
        self, family: Any, change: Change, sums: Statistics
    ) -> tuple[float, dict[str, Array]]:
        return float(change.gains.sum()), {"coefficients": change.slopes}


def _has_zeros(family: Any) -> bool:
    return isinstance(family, WithZeroMass) and family.has_zeros


class _Rows(NamedTuple):
    values: Array
    features: Array  # The log of each value, and then its `log_peak`.
    covariates: Array

    def at(self, steps: slice) -> "_Rows":
        return _Rows(self.values[steps], self.features[steps], self.covariates[steps])


class _LinkedLikelihoods(Likelihoods):
    def __init__(self, response: Linked, family: Any, coefficients: Array, design: Design) -> None:
        self.response, self.coefficients, self.design = response, coefficients, design
        self.spreads, self.constants = (
            response.spreads(family),
            response.constants(family, design.data),
        )
        self.zero_mass = family.zero_mass if _has_zeros(family) else None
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
            "spreads": _Constant(self.spreads),
        }

    def derivatives(self, window: Window, observed: _Rows, predictors: Array) -> Array:
        return self.terms(window, observed, predictors, self.response.n_terms)

    def accumulate(self, window: Window, observed: _Rows, weights: Array, sums: Statistics) -> None:
        for steps, tile in tiles(window, window.begin, window.end, self.scratch):
            rows = observed.at(steps)
            terms = self.derivatives(tile, rows, predict(tile, rows.covariates, self.coefficients))
            _weigh(rows.values, self.zero_mass, weights[steps], terms, sums["totals"])
            sums["expansion"].add_window(tile, rows.covariates, *terms[_SCORE:_OWN])


class _RoughLikelihoods(_LinkedLikelihoods):
    """The usual start of a generalised linear model, which expands each row about its own value."""

    def new_statistics(self) -> Statistics:
        return super().new_statistics() | {"rough": np.zeros(())}

    def derivatives(self, window: Window, observed: _Rows, predictors: Array) -> Array:
        with np.errstate(all="ignore"):
            own = np.tile(self.response.rough_predictors(observed.values), (len(self.spreads), 1))
            terms = super().derivatives(window, observed, own)
            terms[_SCORE] += terms[_INFORMATION] * (own - predictors)
        return terms


class _Constant:
    """A statistic that tells at which parameters the others were summed."""

    def __init__(self, value: Array) -> None:
        self.value = value

    def __iadd__(self, other: Any) -> "_Constant":
        return self

    def __imul__(self, weight: float) -> "_Constant":
        return self


@kernel
def _fill(values: Array, with_peaks: bool, features: Array) -> None:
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
                density = maximum(load(terms, _DENSITY, t, k * size + d) + log_rest, -math.inf)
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
                    chance = (1 - mass) * exp(minimum(load(terms, _DENSITY, t, pair), 0.0))
                    portion = weight / (mass + chance)
                    zeros += where(value == 0.0, portion * mass, 0.0)
                    weight = where(value == 0.0, portion * chance, weight)
                rows += weight
                store(terms, weight, _DENSITY, t, pair)
            totals[_ROWS, k, d] += total(rows)
            totals[_ZEROS, k, d] += total(zeros)
            for term in range(_SCORE, len(terms)):
                rows = splat(0.0)
                for t in range(len(values)):
                    weight = load(terms, _DENSITY, t, pair)
                    weighted = where(weight > 0.0, weight * load(terms, term, t, pair), 0.0)
                    store(terms, weighted, term, t, pair)
                    rows += weighted
                if term >= _OWN:
                    totals[term, k, d] += total(rows)
    restore_mode(mode)


@kernel
def _best_zero_mass(totals: Array, zero_mass: Array) -> None:
    for k in range(len(zero_mass)):
        for d in range(zero_mass.shape[1]):
            zero_mass[k, d] = share(totals[_ZEROS, k, d], totals[_ROWS, k, d], zero_mass[k, d])


@kernel
def _poisson_terms(
    values: Array, features: Array, _: Array, predictors: Array, densities: bool, terms: Array
) -> None:
    size = values.shape[1]
    for pair in range(predictors.shape[1]):
        d = pair % size
        for t in range(len(values)):
            count, predictor = load(values, t, d), minimum(load(predictors, t, pair), _LARGEST_LOG)
            mean = exp(predictor)
            if densities:
                misfit = deviance(count, mean - count, predictor - load(features, t, d))
                store(terms, load(features, t, size + d) - misfit, _DENSITY, t, pair)
            if len(terms) > 1:
                store(terms, count - mean, _SCORE, t, pair)
                store(terms, mean, _INFORMATION, t, pair)


class PoissonResponse(Linked):
    name, kernel = "lambdas", staticmethod(_poisson_terms)


@kernel
def _bernoulli_terms(
    values: Array, _: Array, __: Array, predictors: Array, densities: bool, terms: Array
) -> None:
    for pair in range(predictors.shape[1]):
        d = pair % values.shape[1]
        for t in range(len(values)):
            sign = 2.0 * load(values, t, d) - 1.0
            log_odds = sign * load(predictors, t, pair)  # Of the outcome that was seen.
            odds = exp(-abs(log_odds))
            more = 1.0 + odds
            if densities:
                lost = (odds - (more - 1.0)) * (2.0 - more)  # To rounding, in adding 1.
                store(terms, minimum(log_odds, 0.0) - (log(more) + lost), _DENSITY, t, pair)
            if len(terms) > 1:
                likelier = 1.0 / more
                store(terms, sign * likelier * where(log_odds > 0.0, odds, 1.0), _SCORE, t, pair)
                store(terms, odds * likelier * likelier, _INFORMATION, t, pair)


class BernoulliResponse(Linked):
    name, standard, kernel = "probs", 0.5, staticmethod(_bernoulli_terms)

    def link(self, means: Array) -> Array:
        return np.log(means / (1 - means))

    def mean(self, predictors: Array) -> Array:
        from scipy.special import expit

        return expit(predictors)

    def rough_predictors(self, values: Array) -> Array:
        return (2 * values - 1) * math.log(3)

    def fill(self, values: Array, features: Array) -> None:
        pass


@kernel
def _gamma_terms(
    values: Array, features: Array, sds: Array, predictors: Array, densities: bool, terms: Array
) -> None:
    """The derivatives leave out the shape, which only multiplies them."""
    size = values.shape[1]
    for pair in range(predictors.shape[1]):
        d, sd = pair % size, load(sds, pair // size, pair % size)
        shape = minimum(maximum(1 / (sd * sd), 1e-300), 1e300)
        peak = log_peak(shape) + math.log(shape)
        for t in range(len(values)):
            log_value = load(features, t, d)
            log_ratio = minimum(log_value - load(predictors, t, pair), _LARGEST_LOG)
            ratio = exp(log_ratio)
            divergence = deviance(1.0, ratio - 1.0, log_ratio)
            density = peak - log_value - shape * divergence
            store(terms, where(log_value > -math.inf, density, -math.inf), _DENSITY, t, pair)
            if len(terms) > 1:
                store(terms, ratio - 1.0, _SCORE, t, pair)
                store(terms, ratio, _INFORMATION, t, pair)
                store(terms, divergence, _DIVERGENCE, t, pair)


@kernel
def _raise_to_zero(values: Array) -> None:
    for i in range(len(values)):
        values[i] = maximum(values[i], 0.0)


class GammaResponse(Linked):
    """The family is that of value / mean, so its `sds` are coefficients of variation."""

    name, n_terms, kernel = "means", _OWN + 1, staticmethod(_gamma_terms)
    saturation = 800.0  # Any float may be a value.

    def rough_predictors(self, values: Array) -> Array:
        return np.log(np.where(values > 0, values, np.nan))

    def with_means(self, family: Any, means: Array) -> Any:
        means = np.maximum(means, 1e-280)
        return family.replace(means=means, sds=family.sds * means)

    def standardised(self, plain: Any) -> Any:
        return plain.replace(sds=plain.sds / plain.means)

    def spreads(self, family: Any) -> Array:
        return family.sds

    def fill(self, values: Array, features: Array) -> None:
        _fill(values, False, features)

    def _plain_sums(self, change: Change, totals: Array) -> Statistics:
        """Those of positive values about a mean of 1, whose scatter the change is sure to leave."""
        n_states, size = totals.shape[1:]
        scatter, gains = recordable.copy(totals[_DIVERGENCE]), recordable.copy(change.gains)
        recordable.scale(gains, -1.0)
        recordable.add(scatter, gains.reshape(scatter.shape))
        spread = Spread(gamma.divergence, totals[_ROWS], np.ones(scatter.shape), scatter)
        return {"features": np.zeros((n_states, 3, size)), "spread": spread}

    def with_best_spreads(
        self, family: Any, coefficients: Array, sums: Statistics, free: Set[str]
    ) -> Any:
        change = sums["expansion"].change_to(coefficients)
        if "coefficients" in free:  # Their step loses nothing, even where the bound cannot tell.
            _raise_to_zero(change.gains)
        plain = self._plain_sums(change, sums["totals"])
        return family.replace(sds=family.replace(zero_mass=False).m_step(plain, free & {"sds"}).sds)

    def q_of_change(
        self, family: Any, change: Change, sums: Statistics
    ) -> tuple[float, dict[str, Array]]:
        plain = self._plain_sums(change, sums["totals"])
        value, gradient = family.replace(zero_mass=False).q_function(plain)
        return value, gradient | {"coefficients": family.shapes().reshape(-1, 1) * change.slopes}


@inline
def _saturated(count: Any, size: float) -> tuple[Any, Any]:
    """The log of the trials, and what the log-probability has of them beside the misfit."""
    log_trials = log(size + count)
    return log_trials, -log_trials - log_peak(size + count)


@kernel
def _tabulate(dispersions: Array, table: Array) -> None:
    """For each count, and each state and column, `_saturated` and two of `digamma_rest`."""
    for pair in range(dispersions.size):
        size = 1 / maximum(dispersions[divmod(pair, dispersions.shape[1])], LEAST_DISPERSION)
        for count in range(len(table)):
            table[count, 4 * pair], table[count, 4 * pair + 1] = _saturated(1.0 * count, size)
            table[count, 4 * pair + 2], table[count, 4 * pair + 3], _ = digamma_rest(size + count)


@kernel
def _negative_binomial_terms(
    values: Array,
    features: Array,
    dispersions: Array,
    table: Array,
    predictors: Array,
    densities: bool,
    terms: Array,
) -> None:
    """Its own terms are two derivatives by the dispersion, and two powers of mean² / variance."""
    width = values.shape[1]
    for pair in range(predictors.shape[1]):
        d = pair % width
        dispersion = maximum(load(dispersions, pair // width, d), LEAST_DISPERSION)
        size = 1 / dispersion
        constant = log_peak(size) + math.log(size)
        rest, rest_slope, _ = digamma_rest(size)
        for t in range(len(values)):
            count, predictor = load(values, t, d), minimum(load(predictors, t, pair), _LARGEST_LOG)
            mean = exp(predictor)
            inverse = 1.0 / (size + mean)
            success, rows = size * inverse, indices(minimum(maximum(count, 0.0), 1.0 * len(table)))
            if densities:
                if len(table):
                    log_trials, base = take(table, rows, 4 * pair), take(table, rows, 4 * pair + 1)
                else:
                    log_trials, base = _saturated(count, size)
                log_sum = log(size + mean)
                logs = load(features, t, d), log_trials, predictor - log_sum, log_sum
                misfit = binomial_misfit(count, size, (count - mean) * success, *logs)
                density = load(features, t, width + d) + (constant + base - misfit)
                store(terms, density, _DENSITY, t, pair)
            if len(terms) == 1:
                continue
            trials, excess, reach = size + count, (count - mean) * inverse, mean * success
            store(terms, size * excess, _SCORE, t, pair)
            store(terms, trials * inverse * reach, _INFORMATION, t, pair)
            # Minus the first two derivatives by the size. Their leading terms have cancelled.
            if len(table):
                own, own_slope = take(table, rows, 4 * pair + 2), take(table, rows, 4 * pair + 3)
                per_trial = 1.0 / trials
            else:
                own, own_slope, per_trial = digamma_rest(trials)
            half = 0.5 * count * dispersion * per_trial
            first = deviance(1.0, excess, log(trials * inverse)) - half
            first += where(count > 0.0, own - rest, 0.0)
            second = half * (dispersion + per_trial) - excess * excess * per_trial
            second += where(count > 0.0, own_slope - rest_slope, 0.0)
            store(terms, size * size * first, _SLOPE, t, pair)
            store(terms, size * size * size * (2.0 * first + size * second), _CURVATURE, t, pair)
            store(terms, reach * reach, _SQUARE, t, pair)
            store(terms, reach * reach * reach, _CUBE, t, pair)


@kernel
def _step_dispersions(totals: Array, old: Array, new: Array, curvatures: Array) -> None:
    """Newton's step, with the curvature that makes it exact for the variance of a normal.

    The log-likelihood is nearly that of one, whose variance is in proportion to 1 + dispersion ·
    mean. That factor may fall to a quarter.
    """
    for k in range(len(old)):
        for d in range(old.shape[1]):
            dispersion, slope, squares = old[k, d], totals[_SLOPE, k, d], totals[_SQUARE, k, d]
            new[k, d], curvatures[k, d] = dispersion, squares / 2
            if not LEAST_WEIGHT < squares < math.inf:
                continue
            reach = totals[_CUBE, k, d] / squares
            if dispersion * _LARGEST_CURVED_SIZE > 1:
                observed = totals[_CURVATURE, k, d] - 2 * reach * slope
                curvatures[k, d] = maximum(observed, squares / (2 + 2 * dispersion))
            step = maximum(slope / curvatures[k, d], -0.75 / reach)
            new[k, d] = minimum(maximum(dispersion + step, 0.0), _LARGEST_DISPERSION)


class NegativeBinomialResponse(Linked):
    name, n_terms, cost, kernel = "means", _OWN + 4, 6.0, staticmethod(_negative_binomial_terms)

    def spreads(self, family: Any) -> Array:
        return family.dispersions

    def constants(self, family: Any, data: Dataset) -> tuple[Array, ...]:
        """With a table of what depends on the count alone, which is empty unless it pays."""
        n_counts, width = int(max(data.high, 0)) + 1, 4 * family.dispersions.size
        pays = n_counts <= min(data.n_rows // LANES, _LARGEST_TABLE // width)
        _tabulate(family.dispersions, table := np.empty((n_counts * pays, width)))
        return family.dispersions, table

    def _step(self, sums: Statistics) -> Array:
        old = sums["spreads"].value
        _step_dispersions(sums["totals"], old, *(found := np.empty((2, *old.shape))))
        return found

    def with_best_spreads(
        self, family: Any, coefficients: Array, sums: Statistics, free: Set[str]
    ) -> Any:
        return family.replace(dispersions=self._step(sums)[0]) if "dispersions" in free else family

    def q_of_change(
        self, family: Any, change: Change, sums: Statistics
    ) -> tuple[float, dict[str, Array]]:
        """In the dispersions it is no bound, but the parabola that `_step_dispersions` climbs."""
        value, gradient = super().q_of_change(family, change, sums)
        steps, slopes = family.dispersions - sums["spreads"].value, sums["totals"][_SLOPE]
        bends = self._step(sums)[1] * steps
        value += float((steps * (slopes - bends / 2)).sum())
        return value, gradient | {"dispersions": slopes - bends}
