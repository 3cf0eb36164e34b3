"""For each family with a log or logit link: its terms for a row, and the step for its spread."""

import math
from collections.abc import Set
from typing import Any

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Statistics
from fasthmm._simd import recordable
from fasthmm._simd.elementary import exp, log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.rows import indices, take
from fasthmm._simd.special import deviance, digamma_rest, log_peak
from fasthmm._simd.vectors import (
    LANES,
    load,
    maximum,
    minimum,
    store,
    where,
)
from fasthmm._typing import Array
from fasthmm.emissions import gamma
from fasthmm.emissions._by_column import LEAST_WEIGHT
from fasthmm.emissions._linear import Spread
from fasthmm.emissions._regression.design import Change
from fasthmm.emissions._regression.links import (
    DENSITY,
    INFORMATION,
    LARGEST_LOG,
    OWN,
    ROWS,
    SCORE,
    Linked,
    fill_logs,
)
from fasthmm.emissions.negative_binomial import LEAST_DISPERSION, binomial_misfit

_DIVERGENCE = OWN  # The gamma's own term. The negative binomial has four.
_SLOPE, _CURVATURE, _SQUARE, _CUBE = range(OWN, OWN + 4)
_LARGEST_DISPERSION, _LARGEST_TABLE = 1e12, 2**18
_LARGEST_CURVED_SIZE = 1e8  # Above it, the observed information has fewer digits than the expected.


@kernel
def _poisson_terms(
    values: Array, features: Array, _: Array, predictors: Array, densities: bool, terms: Array
) -> None:
    size = values.shape[1]
    for pair in range(predictors.shape[1]):
        d = pair % size
        for t in range(len(values)):
            count, predictor = load(values, t, d), minimum(load(predictors, t, pair), LARGEST_LOG)
            mean = exp(predictor)
            if densities:
                misfit = deviance(count, mean - count, predictor - load(features, t, d))
                store(terms, load(features, t, size + d) - misfit, DENSITY, t, pair)
            if len(terms) > 1:
                store(terms, count - mean, SCORE, t, pair)
                store(terms, mean, INFORMATION, t, pair)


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
                store(terms, minimum(log_odds, 0.0) - (log(more) + lost), DENSITY, t, pair)
            if len(terms) > 1:
                likelier = 1.0 / more
                store(terms, sign * likelier * where(log_odds > 0.0, odds, 1.0), SCORE, t, pair)
                store(terms, odds * likelier * likelier, INFORMATION, t, pair)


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
            log_ratio = minimum(log_value - load(predictors, t, pair), LARGEST_LOG)
            ratio = exp(log_ratio)
            divergence = deviance(1.0, ratio - 1.0, log_ratio)
            density = peak - log_value - shape * divergence
            store(terms, where(log_value > -math.inf, density, -math.inf), DENSITY, t, pair)
            if len(terms) > 1:
                store(terms, ratio - 1.0, SCORE, t, pair)
                store(terms, ratio, INFORMATION, t, pair)
                store(terms, divergence, _DIVERGENCE, t, pair)


@kernel
def _raise_to_zero(values: Array) -> None:
    for i in range(len(values)):
        values[i] = maximum(values[i], 0.0)


class GammaResponse(Linked):
    """The family is that of value / mean, so its `sds` are coefficients of variation."""

    name, n_terms, kernel = "means", OWN + 1, staticmethod(_gamma_terms)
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
        fill_logs(values, False, features)

    def _plain_sums(self, change: Change, totals: Array) -> Statistics:
        """Those of positive values about a mean of 1, whose scatter the change is sure to leave."""
        n_states, size = totals.shape[1:]
        scatter, gains = recordable.copy(totals[_DIVERGENCE]), recordable.copy(change.gains)
        recordable.scale(gains, -1.0)
        recordable.add(scatter, gains.reshape(scatter.shape))
        spread = Spread(gamma.divergence, totals[ROWS], np.ones(scatter.shape), scatter)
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
            count, predictor = load(values, t, d), minimum(load(predictors, t, pair), LARGEST_LOG)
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
                store(terms, density, DENSITY, t, pair)
            if len(terms) == 1:
                continue
            trials, excess, reach = size + count, (count - mean) * inverse, mean * success
            store(terms, size * excess, SCORE, t, pair)
            store(terms, trials * inverse * reach, INFORMATION, t, pair)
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
    name, n_terms, cost, kernel = "means", OWN + 4, 6.0, staticmethod(_negative_binomial_terms)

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
        falls = self._step(sums)[1] * steps
        value += float((steps * (slopes - falls / 2)).sum())
        return value, gradient | {"dispersions": slopes - falls}
