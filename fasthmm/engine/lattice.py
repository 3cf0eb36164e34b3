"""The buffers of one window, and the recursions that fill them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fasthmm.engine.problem import Problem
from fasthmm.engine.window import Window
from fasthmm.kernels import backward, flows, forward, frames, layout, relay
from fasthmm.kernels.jit import Array
from fasthmm.kernels.products import Moves
from fasthmm.kernels.semirings import MAX_PLUS, WIDE, Semiring
from fasthmm.kernels.vectors import LANES

NO_BUFFER = np.empty((0, 0, LANES))
_RELAY_SLOWDOWN = 4  # Of a row carried alone, against a row in a lane.


class Underflow(Exception):
    """Scaled arithmetic lost mass that might matter, so the work must be done wide."""


def fill_flat(ring: Semiring, vector: Array) -> Array:
    """Set every state, along the first axis, to the semiring's one."""
    vector.fill(0.0 if ring is MAX_PLUS else 1.0)
    if ring is WIDE:
        vector[1::2] = 0.0
    return vector


class Lattice:
    """A window's emissions and moves in one semiring. `kernels.forward` describes the buffers.

    Unless they are to be kept, α overwrites the emissions, which saves room in the cache.
    """

    posterior = predicted = NO_BUFFER
    shifts = frames.NO_SHIFTS

    def __init__(
        self, problem: Problem, ring: Semiring, window: Window, keep_emission: bool = False
    ) -> None:
        start, chain, source, bounds, weights, _ = problem
        take, n_steps, parts = window.take, window.n_steps, 2 if ring is WIDE else 1
        self.ring, self.window, self.chain, self.cost = ring, window, chain, chain.cost(ring)
        self.n_states, self.n_numbers = chain.n_states, parts * chain.n_states
        self.mass, self.closing = take(n_steps + 1, parts, LANES), take(n_steps + 1, LANES)
        self.scratch = take(2, self.n_numbers, LANES)
        self.restarts = restarts = np.empty(n_steps + 1, np.int64)
        self.owned = np.empty((2, LANES), np.int64)
        layout.mark_sequences(
            bounds, weights, window.cuts, window.begin, restarts, self.closing, self.owned
        )
        self.moves, self.covariates = chain.load(ring, window)

        self.alpha = take(n_steps + 1, self.n_numbers, LANES)
        self.emission = take(n_steps, self.n_numbers, LANES) if keep_emission else self.alpha[1:]
        values = window.buffer(self.n_states) if ring is WIDE else self.emission
        self.observed = source.read(window)
        if ring is not MAX_PLUS and source.probability(window, self.observed, values):
            if ring is WIDE:
                frames.widen(values, self.emission)
            frames.apply_start(ring, start, restarts, self.scratch, self.emission)
            return
        source.log_density(window, self.observed, values)
        frames.apply_start(MAX_PLUS, start, restarts, self.scratch, values)
        if ring is not MAX_PLUS:
            self.shifts = take(n_steps, LANES)
            frames.exponentiate(ring, values, self.shifts, self.emission)

    def forward(self, entering: Array | None) -> None:
        """Run forward from the given vectors, or from flat ones."""
        if entering is None:
            fill_flat(self.ring, self.alpha[0])
        else:
            self.alpha[0] = entering
        inputs = (self.ring, self.moves, self.emission, self.restarts)
        outputs = (self.scratch, self.predicted, self.alpha, self.mass)
        for steps in self.window.slices(self.cost, 0, self.window.n_steps):
            if not forward.forward(*inputs, *steps, *outputs):
                raise Underflow

    def backward(self, leaving: Array | None) -> None:
        """Run backward from the given vectors, or from flat ones, and fill `posterior`."""
        window = self.window
        if leaving is None:
            fill_flat(self.ring, self.scratch[0])
        else:
            self.scratch[0] = leaving
        self.posterior = window.buffer(self.n_states)
        inputs = (self.ring, self.moves, self.emission, self.restarts, self.closing)
        # One step into the margin gives the posterior that the seam is checked on.
        for steps in window.slices(self.cost, window.n_steps, window.begin and window.begin - 1):
            backward.backward(*inputs, *steps, self.alpha, self.mass, self.scratch, self.posterior)

    def new_baton(self) -> tuple[Array, Array]:
        """Room for what a relay carries from window to window."""
        return np.empty(self.n_numbers), np.empty(self.n_numbers + LANES)

    def relay(self, backward: bool, baton: tuple[Array, Array], edges: Array) -> None:
        """Fill `edges` with the true vector that enters each lane, or leaves it if `backward`."""
        window = self.window
        inputs = (self.ring, self.moves, self.emission, self.restarts, window.cuts)
        lane_cost = _RELAY_SLOWDOWN / LANES * self.cost * window.n_steps
        if backward:
            kernel, last = relay.relay_backward, window.bounds.item(-1)
        else:
            kernel, last = relay.relay_forward, self.mass
        for lanes in window.slices(lane_cost, LANES * backward, LANES * (not backward)):
            if not kernel(*inputs, *lanes, *baton, edges, last):
                raise Underflow

    def tally(self, first_sequence: int, log_likelihood: Array) -> None:
        window = self.window
        forward.tally(
            self.ring,
            self.mass,
            self.shifts,
            self.restarts,
            window.begin,
            window.end,
            self.owned,
            first_sequence,
            log_likelihood,
        )

    def follow_edges(self, kernel: Callable[..., Any], edges: Moves, out: Array) -> None:
        window = self.window
        inputs = (self.ring, edges, self.alpha, self.emission, self.posterior)
        for begin, end in window.slices(self.cost, window.begin, window.end):
            kernel(*inputs, begin, end, out)

    def pairwise(self) -> Array:
        """ξ as `[step, edge, lane]`, for a chain that is not dense."""
        out = self.window.buffer(self.chain.n_edges)
        self.follow_edges(flows.write_flows, self.moves, out)
        return out
