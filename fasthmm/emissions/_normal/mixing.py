"""Log-densities of mixtures, and each component's share in a row."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._simd.elementary import exp, log
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import (
    LANES,
    flush_subnormals,
    load,
    maximum,
    restore_mode,
    splat,
    store,
    total,
)
from fasthmm._typing import Array
from fasthmm.emissions._normal.density import NormalLikelihoods
from fasthmm.emissions._normal.rows import count_seen, keep_rows

_LOWEST = -sys.float_info.max


@dataclass(slots=True)
class _Rows:
    x: Array
    terms: Array | None = None  # Weighted densities, over the largest of their state.


class MixtureLikelihoods(Likelihoods):
    """`weights` is `(K, M)` and `normal` has the K · M components. It adds the sum "weights"."""

    def __init__(self, weights: Array, normal: NormalLikelihoods) -> None:
        self.normal = normal
        with np.errstate(divide="ignore"):
            self.log_weights = np.log(weights)
        self.width = normal.width + 2 * weights.size + 1
        self.cost = normal.cost + weights.size + len(weights)
        self.n_statistics = normal.n_statistics + weights.size

    def read(self, window: Window) -> _Rows:
        return _Rows(self.normal.read(window))

    def log_density(self, window: Window, observed: _Rows, out: Array) -> None:
        observed.terms = terms = window.buffer(self.log_weights.size)
        self.normal.log_density(window, observed.x, terms)
        _mix(self.log_weights, terms, out)
        if self.normal.has_missing:  # A blank row says nothing of the weights.
            seen = count_seen(window, observed.x)
            keep_rows(seen, terms, terms)
            keep_rows(seen, out, out)

    def new_statistics(self) -> Statistics:
        return self.normal.new_statistics() | {"weights": np.zeros(self.log_weights.shape)}

    def accumulate(self, window: Window, observed: Any, weights: Array, sums: Statistics) -> None:
        if observed.terms is None:
            self.log_density(window, observed, window.buffer(len(self.log_weights)))
        own, size = slice(window.begin, window.end), self.log_weights.size
        joint, counts = window.buffer(size), window.take(size, LANES)
        _share_out(weights[own], observed.terms[own], joint[own], counts, sums["weights"])
        self.normal.accumulate(window, observed.x, joint, sums)


@kernel
def _mix(log_weights: Array, terms: Array, out: Array) -> None:
    """`terms` comes in as the components' log-densities."""
    mode = flush_subnormals()
    n_states, n_mix = log_weights.shape
    for t in range(len(out)):
        for k in range(n_states):
            first, peak, mass = k * n_mix, splat(_LOWEST), splat(0.0)
            for m in range(n_mix):
                peak = maximum(load(terms, t, first + m) + load(log_weights, k, m), peak)
            for m in range(n_mix):
                term = exp(load(terms, t, first + m) + load(log_weights, k, m) - peak)
                store(terms, term, t, first + m)
                mass += term
            store(out, peak + log(mass), t, k)
    restore_mode(mode)


@kernel
def _share_out(weights: Array, terms: Array, joint: Array, by_lane: Array, counts: Array) -> None:
    mode = flush_subnormals()
    n_states, n_mix = counts.shape
    for j in range(len(by_lane)):
        store(by_lane, splat(0.0), j)
    for t in range(len(joint)):
        for k in range(n_states):
            components, mass = range(k * n_mix, (k + 1) * n_mix), splat(0.0)
            for j in components:
                mass += load(terms, t, j)
            scale = load(weights, t, k) / maximum(mass, 0.5)  # The mass is 0, or at least 1.
            for j in components:
                weight = scale * load(terms, t, j)
                store(joint, weight, t, j)
                store(by_lane, load(by_lane, j) + weight, j)
    for k in range(n_states):
        for m in range(n_mix):
            counts[k, m] += total(load(by_lane, k * n_mix + m))
    restore_mode(mode)
