"""The buffers of one window, and the recursions that fill them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fasthmm.engine.problem import Problem
from fasthmm.engine.window import Window
from fasthmm.kernels import backward, flows, forward, frames, relay
from fasthmm.kernels.jit import Array
from fasthmm.kernels.opening import open_window
from fasthmm.kernels.products import Moves
from fasthmm.kernels.semirings import MAX_PLUS, WIDE, Semiring, n_parts
from fasthmm.kernels.vectors import LANES

NO_BUFFER = np.empty((0, 0, LANES))
_RELAY_SLOWDOWN = 4  # Of a row carried alone, against a row in a lane.


class Underflow(Exception):
    """Scaled arithmetic lost mass that might matter, so the work must be done wide."""


def _take_buffers(
    take: Callable[..., Array], ring: Semiring, n_states: int, n_steps: int, keep_emission: bool
) -> tuple[Any, ...]:
    n_numbers = n_parts(ring) * n_states
    alpha, mass = take(n_steps + 1, n_numbers, LANES), take(n_steps + 1, n_parts(ring), LANES)
    restarts, owned = take(n_steps + 1).view(np.int64), take(2, LANES).view(np.int64)
    closing, shifts = take(n_steps + 1, LANES), take(n_steps, LANES)
    edges, scratch = take(2, n_numbers, LANES), take(2, n_numbers, LANES)
    baton = take(*relay.baton_shape(n_numbers))
    # Last come those that only some jobs need, so that the others keep their memory.
    emission = take(n_steps, n_numbers, LANES) if keep_emission else alpha[1:]
    values = take(n_steps, n_states, LANES) if ring is WIDE else emission
    return values, shifts, (emission, restarts, closing, owned, edges), alpha, mass, scratch, baton


class Lattice:
    """A window's emissions and moves in one semiring. `kernels.forward` describes the buffers.

    `edges` holds the vectors that enter and leave each lane, which are flat unless a route knows
    better. Unless they are to be kept, α overwrites the emissions, which saves room in the cache.
    """

    posterior = predicted = NO_BUFFER
    shifts = frames.NO_SHIFTS

    def __init__(
        self, problem: Problem, ring: Semiring, window: Window, keep_emission: bool = False
    ) -> None:
        start, chain, source, bounds, weights, _ = problem
        self.ring, self.window, self.cost = ring, window, chain.cost(ring)
        buffers = window.take_set(_take_buffers, ring, len(start), window.n_steps, keep_emission)
        values, shifts, opened, self.alpha, self.mass, self.scratch, self.baton = buffers
        self.emission, self.restarts, self.closing, self.owned, self.edges = opened
        self.moves, self.covariates = chain.load(ring, window)
        self.observed = observed = source.read(window)
        if ring is MAX_PLUS or not source.probability(window, observed, values):
            source.log_density(window, observed, values)
            if ring is not MAX_PLUS:
                self.shifts = shifts
        in_logs = shifts if self.shifts is shifts else None
        open_window(
            ring, start, bounds, weights, window.cuts, window.begin, values, in_logs, *opened
        )

    @property
    def n_states(self) -> int:
        return self.alpha.shape[1] // n_parts(self.ring)

    def forward(self) -> None:
        for begin, end in self.window.slices(self.cost, 0, self.window.n_steps):
            if not forward.forward(
                self.ring,
                self.moves,
                self.emission,
                self.restarts,
                begin,
                end,
                self.edges,
                self.scratch,
                self.predicted,
                self.alpha,
                self.mass,
            ):
                raise Underflow

    def backward(self, posterior: Array) -> None:
        """Fill `posterior`, which may be `emission` as `kernels.backward` describes."""
        window, self.posterior = self.window, posterior
        # One step into the margin gives the posterior that the seam is checked on.
        for begin, end in window.slices(
            self.cost, window.n_steps, window.begin and window.begin - 1
        ):
            backward.backward(
                self.ring,
                self.moves,
                self.emission,
                self.restarts,
                self.closing,
                begin,
                end,
                self.alpha,
                self.mass,
                self.edges,
                self.scratch,
                posterior,
            )

    def relay(self, backward: bool, baton: Array) -> None:
        """Find the true vector that enters each lane, or leaves it if `backward`.

        `baton` carries a vector on from the window before.
        """
        window = self.window
        lane_cost = _RELAY_SLOWDOWN / LANES * self.cost * window.n_steps
        if backward:
            kernel, last, lanes = (
                relay.relay_backward,
                window.bounds,
                window.slices(lane_cost, LANES, 0),
            )
        else:
            kernel, last, lanes = relay.relay_forward, self.mass, window.slices(lane_cost, 0, LANES)
        for begin, end in lanes:
            if not kernel(
                self.ring,
                self.moves,
                self.emission,
                self.restarts,
                window.cuts,
                begin,
                end,
                baton,
                self.edges,
                last,
            ):
                raise Underflow

    def tally(self, first_sequence: int, log_likelihood: Array) -> None:
        forward.tally(
            self.ring,
            self.mass,
            self.shifts,
            self.restarts,
            self.window.begin,
            self.window.end,
            self.owned,
            first_sequence,
            log_likelihood,
        )

    def follow_edges(self, kernel: Callable[..., Any], edges: Moves, out: Array) -> None:
        window = self.window
        inputs = (self.ring, edges, self.alpha, self.emission, self.posterior)
        for begin, end in window.slices(self.cost, window.begin, window.end):
            kernel(*inputs, begin, end, out)

    def pairwise(self, n_edges: int) -> Array:
        """ξ as `[step, edge, lane]`, for a chain that is not dense."""
        out = self.window.buffer(n_edges)
        self.follow_edges(flows.write_flows, self.moves, out)
        return out
