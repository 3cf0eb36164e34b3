"""Student's t: log-densities from normal ones, and the sums that its M-step needs.

A row's excess is its squared Mahalanobis distance over the degrees of freedom.
"""

import math
import sys
from typing import NamedTuple

import numpy as np

from fasthmm._engine import Likelihoods, Statistics, Window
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
from fasthmm.emissions._normal.dofs import N_TAIL_SUMS, log_sizes
from fasthmm.emissions._normal.gaps import add_rows_with_gaps
from fasthmm.emissions._normal.rows import count_seen

_LARGEST = sys.float_info.max


class _Rows(NamedTuple):
    x: Array
    excess: Array
    logs: Array  # log(1 + excess)
    seen: Array | None  # How many columns each row has, if any are missing.
    peaks: Array | None  # The normal log-density at the centre, for those columns.


class StudentLikelihoods(Likelihoods):
    """Its sums are "moments", in which far rows weigh less, their plain "counts", and "tails".

    "tails" is `[state, columns seen, sum]`, with the sums that `dofs.best_tails` describes.
    """

    def __init__(self, normal: NormalLikelihoods, dofs: Array) -> None:
        from scipy.special import betaln, gammaln

        self.normal, self.dofs, self.peaks = normal, dofs, normal.peaks()
        halves = np.arange(1, normal.width + 1)[:, None] / 2
        # What a t has over a normal at the centre. The beta function keeps its digits for any dofs.
        self.lifts = np.zeros((normal.width + 1, len(dofs)))
        self.lifts[1:] = gammaln(halves) - betaln(halves, dofs / 2) - halves * np.log(dofs / 2)
        self.width, self.cost = normal.width + 3 * len(dofs), normal.cost + 1.5 * len(dofs)
        self.n_statistics = normal.n_statistics + (N_TAIL_SUMS + 1) * self.lifts.size
        if normal.has_missing:
            self.centred = NormalLikelihoods(0 * normal.means, normal.covars, normal.values, True)
            self.width, self.cost = 2 * self.width, self.cost + normal.cost

    def read(self, window: Window) -> _Rows:
        x, n_states = self.normal.read(window), len(self.dofs)
        excess, logs, seen, peaks = window.buffer(n_states), window.buffer(n_states), None, None
        self.normal.log_density(window, x, excess)
        if self.normal.has_missing:
            seen, peaks = count_seen(window, x), window.buffer(n_states)
            self.centred.log_density(window, np.multiply(x, 0, window.take(*x.shape)), peaks)
        _find_excess(self.peaks, peaks, self.dofs, excess, logs)
        return _Rows(x, excess, logs, seen, peaks)

    def log_density(self, window: Window, observed: _Rows, out: Array) -> None:
        _, _, logs, seen, peaks = observed
        _densities(self.peaks, peaks, seen, self.lifts, self.dofs, logs, out)

    def new_statistics(self) -> Statistics:
        return self.normal.new_statistics() | {
            "counts": np.zeros(self.normal.means.shape),
            "tails": np.zeros((*self.lifts.T.shape, N_TAIL_SUMS)),
        }

    def accumulate(self, window: Window, observed: _Rows, weights: Array, sums: Statistics) -> None:
        normal, own, x = self.normal, slice(window.begin, window.end), observed.x
        seen = None if observed.seen is None else observed.seen[own]
        damped, tails = window.buffer(len(self.dofs)), np.zeros(sums["tails"].shape)
        rows = (observed.excess[own], observed.logs[own], weights[own], damped[own])
        if seen is None:
            _sum_tails(normal.width, None, self.dofs, *rows, tails)
        else:
            damped[:] = 0.0
            for n_seen in np.flatnonzero(np.bincount(seen.astype(np.intp).ravel())[1:]) + 1:
                _sum_tails(n_seen, seen, self.dofs, *rows, tails)
        tails[:, :, -1] = tails[:, :, 0] * log_sizes(normal.covars, self.dofs)[:, None]
        sums["tails"] += tails
        if normal.has_missing and not normal.full:
            present = np.equal(x, x, window.take(*x.shape))
            window.add_outer_products(weights, present, sums["counts"])
        else:
            sums["counts"] += tails[:, :, :1].sum(axis=1)
        if normal.has_missing and normal.full:
            moments = sums["moments"]
            add_rows_with_gaps(window, x, damped, normal.means, normal.covars, moments, weights)
        else:
            normal.accumulate(window, x, damped, sums)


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
    lifts: Array,
    dofs: Array,
    logs: Array,
    out: Array,
) -> None:
    size = len(lifts) - 1
    for t in range(len(out)):
        n_seen = splat(float(size)) if seen is None else load(seen, t, 0)
        for k in range(len(dofs)):
            if row_peaks is None:
                peak = splat(load(peaks, k) + load(lifts, size, k))
            else:
                peak = load(row_peaks, t, k) + take(lifts, indices(n_seen), k)
            store(out, peak - 0.5 * (n_seen + load(dofs, k)) * load(logs, t, k), t, k)


@kernel
def _sum_tails(
    n_seen: int,
    seen: Array | None,
    dofs: Array,
    excess: Array,
    logs: Array,
    weights: Array,
    damped: Array,
    tails: Array,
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
        tails[k, n_seen, 0], tails[k, n_seen, 1] = total(count), total(first)
        tails[k, n_seen, 2], tails[k, n_seen, 3] = total(second), total(third)
        tails[k, n_seen, 4] = total(logged)
    restore_mode(mode)
