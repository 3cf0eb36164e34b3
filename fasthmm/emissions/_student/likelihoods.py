"""The log-densities of a t, from those of a normal, and the sums of its E-step."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._simd import recordable
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import kernel
from fasthmm._simd.rows import indices, take
from fasthmm._simd.vectors import (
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
from fasthmm.emissions._normal.density import NormalLikelihoods
from fasthmm.emissions._normal.rows import count_seen
from fasthmm.emissions._student.m_step import find_log_sizes, log_gamma_ratio

_LARGEST = sys.float_info.max
# Weighted sums of 1, b, b², b³, log(1 + q), and of the E-step's own `find_log_sizes`.
_N_TAIL_SUMS = 6


@dataclass(slots=True)
class _Rows:
    """A window's data, and then what `log_density` finds of each row in each state."""

    of_normal: Any  # What the normal likelihoods have read.
    x: Array
    seen: Array | None = None  # How many columns each row has, if any are missing.
    zeros: Any = None  # With the gaps of `x`.
    excess: Any = None  # The squared Mahalanobis distance over the degrees of freedom.
    logs: Any = None  # log(1 + excess)


class StudentLikelihoods(Likelihoods):
    """Its sums are "moments", in which far rows weigh less, their plain "counts", and "tails".

    "tails" is `[state, columns seen, sum]`, with the sums that `best_tails` describes.
    """

    def __init__(self, normal: NormalLikelihoods, dofs: Array) -> None:
        self.normal, self.dofs, self.peaks = normal, dofs, normal.peaks()
        self.log_ratios = np.zeros(((size := normal.means.shape[1]) + 1, len(dofs)))
        _find_log_ratios(dofs, 1 if normal.has_missing else size, self.log_ratios)
        self.width, self.cost = normal.width + 3 * len(dofs), normal.cost + 1.5 * len(dofs)
        self.n_statistics = normal.n_statistics + (_N_TAIL_SUMS + 1) * self.log_ratios.size
        if normal.has_missing:
            origins = np.zeros(normal.means.shape)
            self.centred = NormalLikelihoods(
                origins, normal.covars, normal.values, True, normal.factors
            )
            self.width, self.cost = 2 * self.width, self.cost + normal.cost

    def read(self, window: Window) -> _Rows:
        x = self.normal.values_in(read := self.normal.read(window))
        if not self.normal.has_missing:
            return _Rows(read, x)
        return _Rows(read, x, count_seen(window, x), np.multiply(x, 0, window.take(*x.shape)))

    def log_density(self, window: Window, observed: _Rows, out: Array) -> None:
        n_states, row_peaks = len(self.dofs), None
        observed.excess, observed.logs = window.buffer(n_states), window.buffer(n_states)
        self.normal.log_density(window, observed.of_normal, observed.excess)
        if self.normal.has_missing:
            self.centred.log_density(window, observed.zeros, row_peaks := window.buffer(n_states))
        _find_excess(self.peaks, row_peaks, self.dofs, observed.excess, observed.logs)
        _densities(
            self.peaks, row_peaks, observed.seen, self.log_ratios, self.dofs, observed.logs, out
        )

    def new_statistics(self) -> Statistics:
        return self.normal.new_statistics() | {
            "counts": recordable.zeros(self.normal.means.shape),
            "tails": recordable.zeros((*self.log_ratios.T.shape, _N_TAIL_SUMS)),
        }

    def accumulate(self, window: Window, observed: _Rows, weights: Array, sums: Statistics) -> None:
        normal, own, x = self.normal, slice(window.begin, window.end), observed.x
        if observed.logs is None:
            self.log_density(window, observed, window.buffer(len(self.dofs)))
        counts, damped = sums["counts"], window.buffer(len(self.dofs))
        seen, widths = None, [x.shape[1]]
        if observed.seen is not None:
            seen = observed.seen[own]
            widths = (np.flatnonzero(np.bincount(seen.astype(np.intp).ravel())[1:]) + 1).tolist()
            recordable.assign(damped, np.zeros(damped.shape))
            if not normal.full:  # Each column has a count of its own.
                window.add_outer_products(weights, (x == x).astype(np.float64), counts)
                counts = np.empty((len(counts), 0))
        sizes = find_log_sizes(normal.covars, self.dofs)
        rows = observed.excess[own], observed.logs[own], weights[own], damped[own]
        for n_seen in widths:
            _sum_tails(n_seen, seen, self.dofs, sizes, *rows, sums["tails"], counts)
        normal.accumulate(window, observed.of_normal, damped, sums, weights)


@kernel
def _find_log_ratios(dofs: Array, fewest: int, log_ratios: Array) -> None:
    """Of a t's density to a normal's at the centre, for each number of columns from `fewest`."""
    for size in range(fewest, len(log_ratios)):
        for k in range(len(dofs)):
            half = dofs[k] / 2
            log_ratios[size, k] = log_gamma_ratio(half, size / 2) - size / 2 * math.log(half)


@kernel
def _find_excess(
    peaks: Array, row_peaks: Array | None, dofs: Array, excess: Array, logs: Array
) -> None:
    """`excess` comes in as the normal log-densities."""
    for t in range(len(excess)):
        for k in range(len(dofs)):
            peak = splat(load(peaks, k)) if row_peaks is None else load(row_peaks, t, k)
            value = maximum((peak - load(excess, t, k)) * (2.0 / load(dofs, k)), 0.0)
            more = 1.0 + value
            lost = (value - (more - 1.0)) * maximum(2.0 - more, 0.0)  # To rounding, in adding 1.
            store(logs, where(value < math.inf, log(more) + lost, math.inf), t, k)
            store(excess, minimum(value, _LARGEST), t, k)


@kernel
def _densities(
    peaks: Array,
    row_peaks: Array | None,
    seen: Array | None,
    log_ratios: Array,
    dofs: Array,
    logs: Array,
    out: Array,
) -> None:
    size = len(log_ratios) - 1
    for t in range(len(out)):
        n_seen = splat(float(size)) if seen is None else load(seen, t, 0)
        for k in range(len(dofs)):
            if row_peaks is None:
                peak = splat(load(peaks, k) + load(log_ratios, size, k))
            else:
                peak = load(row_peaks, t, k) + take(log_ratios, indices(n_seen), k)
            store(out, peak - 0.5 * (n_seen + load(dofs, k)) * load(logs, t, k), t, k)


@kernel
def _sum_tails(
    n_seen: int,
    seen: Array | None,
    dofs: Array,
    log_sizes: Array,
    excess: Array,
    logs: Array,
    weights: Array,
    damped: Array,
    tails: Array,
    counts: Array,
) -> None:
    """For the rows with `n_seen` columns. `damped` is the weight times the expected precision."""
    mode = flush_subnormals()
    for k in range(len(dofs)):
        count = logged = first = second = third = splat(0.0)
        boost = 1.0 + n_seen / dofs[k]
        for t in range(len(weights)):
            weight, value, before = load(weights, t, k), load(excess, t, k), splat(0.0)
            if seen is not None:
                weight = where(load(seen, t, 0) == float(n_seen), weight, 0.0)
                before = load(damped, t, k)
            precision = 1.0 / (1.0 + value)
            store(damped, before + weight * precision * boost, t, k)
            share = value * precision
            count += weight
            logged += weight * minimum(load(logs, t, k), _LARGEST)
            first += weight * share
            second += weight * share * share
            third += weight * share * share * share
        own, n_rows = tails[k, n_seen], total(count)
        own[0] += n_rows
        own[1] += total(first)
        own[2] += total(second)
        own[3] += total(third)
        own[4] += total(logged)
        own[5] += n_rows * log_sizes[k]
        for d in range(counts.shape[1]):
            counts[k, d] += n_rows
    restore_mode(mode)
