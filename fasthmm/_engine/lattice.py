"""The buffers of one window, and the recursions that fill them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fasthmm._engine.chains import as_numbers
from fasthmm._engine.problem import Problem
from fasthmm._engine.window import Window
from fasthmm._kernels.backward import backward, burn_in_backward
from fasthmm._kernels.forward import add_log_likelihoods, forward
from fasthmm._kernels.likelihoods import NO_SHIFTS, prepare_window
from fasthmm._kernels.scan import carry_shape, scan_and_smooth, scan_backward, scan_forward
from fasthmm._kernels.semirings import MAX_PLUS, WIDE, Semiring, n_parts
from fasthmm._kernels.transfer import record_row
from fasthmm._simd import recordable
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

NO_BUFFER = np.empty((0, 0, LANES))
_SCAN_COST = 4 / LANES  # Of a row carried alone, against a step of all lanes.


class Underflow(Exception):
    """Scaled arithmetic lost probability that might matter, so the work must be done wide."""


def _take_buffers(
    take: Callable[..., Array], semiring: Semiring, n_states: int, n_steps: int, keep_emission: bool
) -> tuple[Any, ...]:
    n_numbers = n_parts(semiring) * n_states
    alpha, scales = take(n_steps + 1, n_numbers, LANES), take(n_steps + 1, n_parts(semiring), LANES)
    restarts, sequences = take(n_steps + 1).view(np.int64), take(2, LANES).view(np.int64)
    end_weights, shifts = take(n_steps + 1, LANES), take(n_steps, LANES)
    ends, scratch = take(2, n_numbers, LANES), take(2, n_numbers, LANES)
    carry = take(*carry_shape(n_numbers))
    # Last come those that only some jobs need, so that the others keep their memory.
    emission = take(n_steps, n_numbers, LANES) if keep_emission else alpha[1:]
    values = take(n_steps, n_states, LANES) if semiring is WIDE else emission
    return (
        values,
        shifts,
        (emission, restarts, end_weights, sequences, ends),
        alpha,
        scales,
        scratch,
        carry,
    )


@cache
def _unit_vectors(semiring: Semiring, n_states: int) -> Array:
    """For each state, `ends` in which all lanes enter from it."""
    numbers = recordable.once(as_numbers, semiring, np.eye(n_states).ravel())
    return numbers.reshape(n_states, 1, -1, 1).repeat(LANES, axis=3)


class Lattice:
    """A window's buffers in one semiring, as `kernels.forward` and `kernels.backward` name them.

    `ends` holds the vectors that enter and leave each lane, which are flat unless a route knows
    better. Unless they are to be kept, α overwrites the emissions, which saves room in the cache.
    A job that wants `gamma` or `predicted` gives them room.
    """

    gamma = predicted = NO_BUFFER
    shifts = NO_SHIFTS

    def __init__(
        self, problem: Problem, semiring: Semiring, window: Window, keep_emission: bool = False
    ) -> None:
        start, chain, source, bounds, weights, _ = problem
        self.semiring, self.window, self.cost = semiring, window, chain.cost(semiring)
        buffers = window.take_set(
            _take_buffers, semiring, len(start), window.n_steps, keep_emission
        )
        values, shifts, prepared, self.alpha, self.scales, self.scratch, self.carry = buffers
        self.emission, self.restarts, self.end_weights, self.sequences, self.ends = prepared
        self.transitions, self.covariates = chain.load(semiring, window)
        self._inputs = semiring, self.transitions, self.emission, self.restarts, self.ends
        self.observed = observed = window.read_once(source.read)
        if semiring is MAX_PLUS:
            source.log_density(window, observed, values)
            shifts = None
        elif source.probability(window, observed, values):
            shifts = None
        else:
            source.log_density(window, observed, values)
            self.shifts = shifts
        prepare_window(
            semiring,
            start,
            bounds,
            weights,
            window.cuts,
            window.begin,
            window.end,
            values,
            shifts,
            *prepared,
        )

    @property
    def n_states(self) -> int:
        return self.alpha.shape[1] // n_parts(self.semiring)

    def _forward(self, n_steps: int) -> None:
        for steps in self.window.slices(self.cost, 0, n_steps):
            if not forward(
                *self._inputs, *steps, self.scratch, self.alpha, self.scales, self.predicted
            ):
                raise Underflow

    def recurse(self) -> None:
        """Run forward, and back too if there is a `gamma` to fill."""
        if self.gamma is NO_BUFFER:
            self._forward(self.window.n_steps)
        else:
            self._forward(self.window.end)
            self._backward()

    def _backward(self) -> None:
        window = self.window
        if window.n_steps > window.end:
            for steps in window.slices(self.cost, window.end, window.n_steps, -1):
                burn_in_backward(*self._inputs, *steps, self.scratch)
        # One step into the burn-in gives the γ that the chunk boundary is checked on.
        for steps in window.slices(self.cost, window.begin and window.begin - 1, window.end, -1):
            backward(
                *self._inputs,
                *steps,
                self.scratch,
                self.alpha,
                self.scales,
                self.end_weights,
                self.gamma,
            )

    def find_transfers(self, matrices: Array) -> None:
        """Each lane's transfer matrix, by a forward pass from each state.

        A pass may underflow: what it loses is as small against the true α, which `recurse` checks.
        """
        room = self.scratch, self.alpha, self.scales, NO_BUFFER
        for one_state, row in zip(
            _unit_vectors(self.semiring, self.n_states), matrices, strict=True
        ):
            for steps in self.window.slices(self.cost, 0, self.window.n_steps):
                recordable.ignoring_result(forward, *self._inputs[:-1], one_state, *steps, *room)
            record_row(self.semiring, self.alpha, self.scales, self.restarts, row)

    def scan_forward(self, carry: Array) -> None:
        """Find the true vector that enters each lane. `carry` carries it between windows."""
        window = self.window
        for lanes in window.slices(_SCAN_COST * self.cost * window.n_steps, 0, LANES):
            if not scan_forward(*self._inputs, *lanes, window.cuts, carry, self.scales):
                raise Underflow

    def scan_backward(self, carry: Array) -> None:
        """The same for the vector that leaves each lane."""
        window = self.window
        for lanes in window.slices(_SCAN_COST * self.cost * window.n_steps, 0, LANES, -1):
            if not scan_backward(*self._inputs, *lanes, window.cuts, carry, window.bounds):
                raise Underflow

    def scan_and_smooth(self) -> None:
        """Both scans and `recurse`, for a window that holds all rows and takes no time."""
        window = self.window
        if not scan_and_smooth(
            *self._inputs,
            window.cuts,
            window.bounds,
            self.carry,
            self.scratch,
            self.alpha,
            self.scales,
            self.predicted,
            self.end_weights,
            self.gamma,
        ):
            raise Underflow

    def add_log_likelihoods(self, first_sequence: int, log_likelihood: Array) -> bool:
        """Add the window's part of each log-likelihood, and say whether it met a huge density."""
        return add_log_likelihoods(
            self.semiring,
            self.scales,
            self.shifts,
            self.restarts,
            self.window.begin,
            self.window.end,
            self.sequences,
            first_sequence,
            log_likelihood,
        )
