"""Log-densities of mixtures, and each component's share in a row."""

import sys
from typing import NamedTuple

import numpy as np

from fasthmm.emissions.normal.density import NormalFrames
from fasthmm.emissions.normal.rows import count_seen, keep_rows
from fasthmm.engine import Frames, Statistics, Window
from fasthmm.kernels.elementary import exp, log
from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.vectors import (
    LANES,
    flush_subnormals,
    load,
    maximum,
    restore_mode,
    splat,
    store,
    total,
)

_LOWEST = -sys.float_info.max


class _Mixed(NamedTuple):
    x: Array
    shares: Array  # Of each component within its state.
    log_densities: Array


class MixtureFrames(Frames):
    """`weights` is `(K, M)` and `normal` has the K · M components. It adds the sum "weights"."""

    def __init__(self, weights: Array, normal: NormalFrames) -> None:
        self.normal = normal
        with np.errstate(divide="ignore"):
            self.log_weights = np.log(weights)
        self.width = normal.width + 2 * weights.size + len(weights)
        self.cost = normal.cost + weights.size + len(weights)
        self.n_statistics = normal.n_statistics + weights.size

    def read(self, window: Window) -> _Mixed:
        x = self.normal.read(window)
        shares, densities = (
            window.buffer(self.log_weights.size),
            window.buffer(len(self.log_weights)),
        )
        self.normal.log_density(window, x, shares)
        _mix(self.log_weights, shares, densities)
        if self.normal.has_missing:  # A blank row says nothing of the weights.
            seen = count_seen(window, x)
            keep_rows(seen, shares, shares)
            keep_rows(seen, densities, densities)
        return _Mixed(x, shares, densities)

    def log_density(self, window: Window, observed: _Mixed, out: Array) -> None:
        out[:] = observed.log_densities

    def new_statistics(self) -> Statistics:
        return self.normal.new_statistics() | {"weights": np.zeros(self.log_weights.shape)}

    def accumulate(
        self, window: Window, observed: _Mixed, weights: Array, sums: Statistics
    ) -> None:
        own, size = slice(window.begin, window.end), self.log_weights.size
        joint, counts = window.buffer(size), window.take(size, LANES)
        _share_out(weights[own], observed.shares[own], joint[own], counts, sums["weights"])
        self.normal.accumulate(window, observed.x, joint, sums)


@kernel
def _mix(log_weights: Array, shares: Array, out: Array) -> None:
    """`shares` comes in as the components' log-densities."""
    mode = flush_subnormals()
    n_states, n_mix = log_weights.shape
    for t in range(len(out)):
        for k in range(n_states):
            first, peak, mass = k * n_mix, splat(_LOWEST), splat(0.0)
            for m in range(n_mix):
                peak = maximum(load(shares, t, first + m) + load(log_weights, k, m), peak)
            for m in range(n_mix):
                term = exp(load(shares, t, first + m) + load(log_weights, k, m) - peak)
                store(shares, term, t, first + m)
                mass += term
            store(out, peak + log(mass), t, k)
            scale = 1.0 / maximum(mass, 0.5)  # The mass is 0, or at least 1.
            for m in range(n_mix):
                store(shares, load(shares, t, first + m) * scale, t, first + m)
    restore_mode(mode)


@kernel
def _share_out(weights: Array, shares: Array, joint: Array, by_lane: Array, counts: Array) -> None:
    mode = flush_subnormals()
    n_states, n_mix = counts.shape
    for j in range(len(by_lane)):
        store(by_lane, splat(0.0), j)
    for t in range(len(joint)):
        for k in range(n_states):
            for j in range(k * n_mix, (k + 1) * n_mix):
                weight = load(weights, t, k) * load(shares, t, j)
                store(joint, weight, t, j)
                store(by_lane, load(by_lane, j) + weight, j)
    for k in range(n_states):
        for m in range(n_mix):
            counts[k, m] += total(load(by_lane, k * n_mix + m))
    restore_mode(mode)
