"""The buffers of one window, and the recursions that fill them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fasthmm.engine.problem import Problem
from fasthmm.engine.window import Window
from fasthmm.kernels import flows, frames
from fasthmm.kernels.backward import backward, cross_margin
from fasthmm.kernels.forward import forward, tally
from fasthmm.kernels.jit import Array
from fasthmm.kernels.lone import relay_and_smooth
from fasthmm.kernels.opening import open_window
from fasthmm.kernels.products import Moves
from fasthmm.kernels.relay import baton_shape, relay_backward, relay_forward
from fasthmm.kernels.semirings import MAX_PLUS, WIDE, Semiring, n_parts
from fasthmm.kernels.vectors import LANES

NO_BUFFER = np.empty((0, 0, LANES))
_RELAY_COST = 4 / LANES  # Of a row carried alone, against a step of all lanes.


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
    baton = take(*baton_shape(n_numbers))
    # Last come those that only some jobs need, so that the others keep their memory.
    emission = take(n_steps, n_numbers, LANES) if keep_emission else alpha[1:]
    values = take(n_steps, n_states, LANES) if ring is WIDE else emission
    return values, shifts, (emission, restarts, closing, owned, edges), alpha, mass, scratch, baton


class Lattice:
    """A window's emissions and moves in one semiring. `kernels.forward` describes the buffers.

    `edges` holds the vectors that enter and leave each lane, which are flat unless a route knows
    better. Unless they are to be kept, α overwrites the emissions, which saves room in the cache.
    A job that wants `posterior` or `predicted` gives them room.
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
        self._inputs = ring, self.moves, self.emission, self.restarts, self.edges
        self.observed = observed = source.read(window)
        if ring is MAX_PLUS:
            source.log_density(window, observed, values)
            shifts = None
        elif source.probability(window, observed, values):
            shifts = None
        else:
            source.log_density(window, observed, values)
            self.shifts = shifts
        open_window(
            ring,
            start,
            bounds,
            weights,
            window.cuts,
            window.begin,
            window.end,
            values,
            shifts,
            *opened,
        )

    @property
    def n_states(self) -> int:
        return self.alpha.shape[1] // n_parts(self.ring)

    def _forward(self, n_steps: int) -> None:
        for steps in self.window.slices(self.cost, 0, n_steps):
            if not forward(
                *self._inputs, *steps, self.scratch, self.alpha, self.mass, self.predicted
            ):
                raise Underflow

    def recurse(self) -> None:
        """Run forward, and back too if there is a `posterior` to fill."""
        if self.posterior is NO_BUFFER:
            self._forward(self.window.n_steps)
        else:
            self._forward(self.window.end)
            self._backward()

    def _backward(self) -> None:
        window = self.window
        if window.n_steps > window.end:
            for steps in window.slices(self.cost, window.end, window.n_steps, -1):
                cross_margin(*self._inputs, *steps, self.scratch)
        # One step into the margin gives the posterior that the seam is checked on.
        for steps in window.slices(self.cost, window.begin and window.begin - 1, window.end, -1):
            backward(
                *self._inputs,
                *steps,
                self.scratch,
                self.alpha,
                self.mass,
                self.closing,
                self.posterior,
            )

    def relay_forward(self, baton: Array) -> None:
        """Find the true vector that enters each lane. `baton` carries it between windows."""
        window = self.window
        for lanes in window.slices(_RELAY_COST * self.cost * window.n_steps, 0, LANES):
            if not relay_forward(*self._inputs, *lanes, window.cuts, baton, self.mass):
                raise Underflow

    def relay_backward(self, baton: Array) -> None:
        """The same for the vector that leaves each lane."""
        window = self.window
        for lanes in window.slices(_RELAY_COST * self.cost * window.n_steps, 0, LANES, -1):
            if not relay_backward(*self._inputs, *lanes, window.cuts, baton, window.bounds):
                raise Underflow

    def relay_and_smooth(self) -> None:
        """Both relays and `recurse`, for a window that holds all rows and takes no time."""
        window = self.window
        if not relay_and_smooth(
            *self._inputs,
            window.cuts,
            window.bounds,
            self.baton,
            self.scratch,
            self.alpha,
            self.mass,
            self.predicted,
            self.closing,
            self.posterior,
        ):
            raise Underflow

    def tally(self, first_sequence: int, log_likelihood: Array) -> bool:
        return tally(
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
