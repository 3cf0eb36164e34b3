"""The buffers of one window, and the recursions that fill them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fasthmm.engine.problem import Problem
from fasthmm.engine.window import Window
from fasthmm.kernels import backward, flows, forward, frames, layout, relay
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import MAX_PLUS, SCALED, WIDE, Semiring, n_parts
from fasthmm.kernels.vectors import LANES

NO_POSTERIOR = np.empty((0, 0, LANES))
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
    """A window's emissions and moves in one semiring. `kernels.forward` describes the buffers."""

    alpha: Array
    predicted: Array

    def __init__(self, problem: Problem, ring: Semiring, window: Window) -> None:
        self.ring, self.window, self.chain = ring, window, problem.chain
        self.n_states = problem.chain.n_states
        self.n_numbers = n_parts(ring) * self.n_states
        self.cost = problem.chain.cost(ring)
        self.posterior = NO_POSTERIOR
        n_slots = window.n_steps + 1
        self.mass = window.take(n_slots, n_parts(ring), LANES)
        self.closing = window.take(n_slots, LANES)
        self.restarts = np.empty(n_slots, np.int64)
        self.owned = np.empty((2, LANES), np.int64)
        layout.mark_sequences(
            problem.bounds,
            problem.weights,
            window.cuts,
            window.begin,
            self.restarts,
            self.closing,
            self.owned,
        )
        self.moves, self.covariates = problem.chain.load(ring, window)
        self._load_emission(problem)

    def _load_emission(self, problem: Problem) -> None:
        ring, window, source = self.ring, self.window, problem.frames
        self.observed = source.read(window)
        self.emission = values = window.buffer(self.n_states)
        self.shifts = frames.NO_SHIFTS
        if ring is SCALED and source.probability(window, self.observed, values):
            frames.apply_start(problem.start, False, self.restarts, values)
            return
        source.log_density(window, self.observed, values)
        frames.apply_start(problem.start, True, self.restarts, values)
        if ring is not MAX_PLUS:
            self.shifts = window.take(window.n_steps, LANES)
            self.emission = window.buffer(self.n_numbers) if ring is WIDE else values
            frames.exponentiate(ring, values, self.shifts, self.emission)

    def forward(self, entering: Array | None, *, keep_predicted: bool = False) -> None:
        """Run forward from the given vectors, or from flat ones."""
        window = self.window
        self.alpha = window.take(window.n_steps + 1, self.n_numbers, LANES)
        self.predicted = window.take(window.n_steps if keep_predicted else 1, self.n_numbers, LANES)
        if entering is None:
            fill_flat(self.ring, self.alpha[0])
        else:
            self.alpha[0] = entering
        inputs = (self.ring, self.moves, self.emission, self.restarts)
        for begin, end in window.slices(self.cost, 0, window.n_steps):
            if not forward.forward(*inputs, begin, end, self.predicted, self.alpha, self.mass):
                raise Underflow

    def backward(self, leaving: Array | None) -> None:
        """Run backward from the given vectors, or from flat ones, and fill `posterior`."""
        window = self.window
        beta = self.predicted[0]
        if leaving is None:
            fill_flat(self.ring, beta)
        else:
            beta[:] = leaving
        self.posterior = window.buffer(self.n_states)
        inputs = (self.ring, self.moves, self.emission, self.restarts, self.closing)
        # One step into the margin gives the posterior that the seam is checked on.
        for begin, end in window.slices(self.cost, window.n_steps, max(window.begin - 1, 0)):
            backward.backward(*inputs, begin, end, self.alpha, self.mass, beta, self.posterior)

    def new_relay_vectors(self) -> tuple[Array, Array]:
        """A flat vector, and one padded for `move` to write into."""
        exact, padded = np.empty(self.n_numbers), np.empty(self.n_numbers + LANES)
        return fill_flat(self.ring, exact), fill_flat(self.ring, padded)

    def relay_forward(self, vectors: tuple[Array, Array], entering: Array) -> None:
        self._relay(relay.relay_forward, 1, *vectors, entering, self.mass)

    def relay_backward(self, vectors: tuple[Array, Array], leaving: Array) -> None:
        self._relay(relay.relay_backward, -1, *vectors, leaving)

    def _relay(self, kernel: Callable[..., bool], direction: int, *buffers: Array) -> None:
        window = self.window
        inputs = (self.ring, self.moves, self.emission, self.restarts, window.cuts)
        lane_cost = _RELAY_SLOWDOWN * self.cost * window.n_steps / LANES
        for begin, end in window.slices(lane_cost, *(0, LANES)[::direction]):
            if not kernel(*inputs, begin, end, *buffers):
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
            window.take(2, LANES),
            first_sequence,
            log_likelihood,
        )

    def follow_edges(self, kernel: Callable[..., Any], out: Array) -> None:
        window = self.window
        inputs = (self.ring, self.moves, self.alpha, self.emission, self.posterior)
        for begin, end in window.slices(self.cost, window.begin, window.end):
            kernel(*inputs, begin, end, out)

    def pairwise(self) -> Array:
        """ξ as `[step, edge, lane]`, for a chain that is not dense."""
        out = self.window.buffer(self.chain.n_edges)
        self.follow_edges(flows.write_flows, out)
        return out
