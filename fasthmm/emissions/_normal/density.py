"""Log-densities of normal distributions, with diagonal or full covariances."""

import math
from typing import Any

import numpy as np

from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._simd.symbolic import Real
from fasthmm._simd.tracing import traced
from fasthmm._simd.vectors import LANES, load, maximum, splat, store
from fasthmm._typing import Array
from fasthmm.emissions._normal.gaps import Conditionals, find_gaps
from fasthmm.emissions._normal.matrices import LOG_ROOT_TWO_PI, whiteners_and_peaks
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions._normal.rows import count_seen, keep_rows


def factorise(covars: Array) -> tuple[Array, ...]:
    """What densities need of variances or matrices."""
    if covars.ndim == 3 and covars.shape[1] > 1:
        return whiteners_and_peaks(covars)
    terms = np.empty((3, len(covars), covars.shape[1]))
    _diagonal_terms(covars if covars.ndim == 2 else covars[:, 0], terms)
    return (terms,)


class NormalLikelihoods(Likelihoods):
    """`means` is `(K, D)`, and `covars` is `(K, D)` variances or `(K, D, D)` matrices.

    Its one statistic is "moments". `read` gathers `values`; the other methods take any
    `[step, column, lane]` buffer that depends on the data alone, so a family may hand them
    transformed data. `factors` is `factorise(covars)`, if that is at hand.
    """

    def __init__(
        self, means: Array, covars: Array, values: Array, has_missing: bool, factors: Any = None
    ) -> None:
        n_states, size = means.shape
        self.means, self.values, self.has_missing = means, values, has_missing
        self.full = covars.ndim == 3 and size > 1
        self.covars = covars[:, 0] if covars.ndim == 3 and size == 1 else covars
        self.factors = factors or factorise(covars)
        self.width, self.n_statistics = size, covars.size + 2 * n_states * size
        self.cost = 1.0 * n_states + 0.3 * size + 0.07 * n_states * size + 0.04 * covars.size
        if self.full and has_missing:
            self.conditionals = Conditionals(means, covars, self.factors[0])

    def peaks(self) -> Array:
        """The log-density of each state at its mean."""
        if self.full:
            return self.factors[1]
        return recordable.rearranged(self.factors[0], lambda terms: terms[2, :, 0])

    def read(self, window: Window) -> Array:
        return window.gather(self.values)

    def values_in(self, observed: Any) -> Array:
        """The values among what `read` gave."""
        return observed

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        if not self.full:
            _diagonal_densities(
                observed, self.means, self.factors[0], self.has_missing or None, out
            )
            return
        offsets = window.take(self.width, LANES)

        def of_whole_rows(x: Array, *states: int) -> None:
            for begin, end in window.slices(self.cost, 0, len(out)):
                _full_densities(
                    x[begin:end], *states, self.means, *self.factors, offsets, out[begin:end]
                )

        if self.has_missing:
            gaps = recordable.once(find_gaps, observed)
            self.conditionals.log_density(window, observed, gaps, of_whole_rows, out)
        else:
            of_whole_rows(observed, 0, len(self.means))

    def new_statistics(self) -> Statistics:
        return {"moments": Moments(*self.means.shape, full=self.full)}

    def accumulate(
        self,
        window: Window,
        observed: Array,
        weights: Array,
        sums: Statistics,
        gap_weights: Array | None = None,
    ) -> None:
        """The covariances of what is missing count by `gap_weights`, if those are given."""
        moments = sums["moments"]
        if not (self.full and self.has_missing):
            moments.add_window(window, observed, weights, self.means, self.has_missing)
            return
        keep_rows(count_seen(window, observed), weights, kept := window.buffer(len(self.means)))
        gaps = recordable.once(find_gaps, observed)
        gap_weights = weights if gap_weights is None else gap_weights
        self.conditionals.accumulate(window, observed, gaps, kept, gap_weights, self.means, moments)


@kernel
def _diagonal_terms(variances: Array, terms: Array) -> None:
    """1 / (σ√2), the log of each column's normaliser, and in column 0 their sum."""
    for k in range(len(variances)):
        terms[2, k, 0] = 0.0
        for d in range(variances.shape[1]):
            terms[0, k, d] = math.sqrt(0.5) / math.sqrt(variances[k, d])
            terms[1, k, d] = -0.5 * math.log(variances[k, d]) - LOG_ROOT_TWO_PI
            terms[2, k, 0] += terms[1, k, d]


@traced
def _add_column(density: Real, x: Real, mean: Real, scale: Real, log_peak: Real, gaps: Any) -> Real:
    """Without `gaps`, the `log_peak` is in `density` already."""
    # x comes second so that its load folds in. With the zero, both products are multiply-adds of
    # one latency, which do not stall each other.
    z = (mean - x) * scale + 0.0
    return density - z * z if gaps is None else density + (x == x).choose(log_peak - z * z, 0.0)


@kernel
def _diagonal_densities(
    x: Array, means: Array, terms: Array, gaps: bool | None, out: Array
) -> None:
    """`gaps` is None for complete data, which then compiles without any test for NaN."""
    n_states, size = means.shape
    last = len(out) - 1
    for t in range(0, len(out), 4):  # Four steps at a time share the loads of the parameters.
        u, v, w = min(t + 1, last), min(t + 2, last), min(t + 3, last)
        for k in range(n_states):
            a = b = c = e = splat(load(terms, 2, k, 0) if gaps is None else 0.0)
            for d in range(size):
                mean, scale, peak = load(means, k, d), load(terms, 0, k, d), load(terms, 1, k, d)
                a = _add_column(a, load(x, t, d), mean, scale, peak, gaps)
                b = _add_column(b, load(x, u, d), mean, scale, peak, gaps)
                c = _add_column(c, load(x, v, d), mean, scale, peak, gaps)
                e = _add_column(e, load(x, w, d), mean, scale, peak, gaps)
            store(out, a, t, k)
            store(out, b, u, k)
            store(out, c, v, k)
            store(out, e, w, k)


@kernel
def _full_densities(
    x: Array,
    first_state: int,
    end_state: int,
    means: Array,
    whiteners: Array,
    constants: Array,
    offsets: Array,
    out: Array,
) -> None:
    size = means.shape[1]
    for k in range(first_state, end_state):
        for t in range(len(out)):
            for d in range(size):
                store(offsets, load(x, t, d) - load(means, k, d), d)
            distance = splat(0.0)
            for i in range(size % 4):
                a = splat(0.0)
                for d in range(i + 1):
                    a += load(offsets, d) * load(whiteners, k, i, d)
                distance += a * a
            for i in range(size % 4, size, 4):
                a = b = c = e = splat(0.0)
                for d in range(i + 4):
                    offset = load(offsets, d)
                    a += offset * load(whiteners, k, i, d)
                    b += offset * load(whiteners, k, i + 1, d)
                    c += offset * load(whiteners, k, i + 2, d)
                    e += offset * load(whiteners, k, i + 3, d)
                distance += (a * a + b * b) + (c * c + e * e)
            # A distance that overflows may come out as NaN, and stands for density zero.
            store(out, maximum(load(constants, k) - 0.5 * distance, -math.inf), t, k)
