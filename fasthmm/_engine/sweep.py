"""Run a job over all rows, by the quickest route that is exact for this model and data."""

import math
from bisect import bisect
from collections.abc import Iterator

import numpy as np

from fasthmm._engine.job import Job, PartialResult
from fasthmm._engine.lattice import Lattice, Underflow
from fasthmm._engine.plan import Demand, even_plan, scan_plan, whole_plan
from fasthmm._engine.problem import Problem
from fasthmm._engine.routes import (
    Route,
    SequentialScan,
    SlowMixing,
    Split,
    Transfer,
    run_single_block,
)
from fasthmm._engine.tables import PossibleStates
from fasthmm._engine.threads import keep_going
from fasthmm._engine.window import Window
from fasthmm._engine.workspace import Workspace
from fasthmm._kernels import boundaries
from fasthmm._kernels.forward import ENTERING
from fasthmm._kernels.semirings import MAX_PLUS, SCALED, Semiring, n_parts
from fasthmm._simd import recordable
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

_TRANSFER_STATES = 4
_TRANSFER_FROM_ROWS = 20_000
# The padding that whole sequences may cost, against a burn-in and against the slower routes.
_TIGHT_PADDING, _LOOSE_PADDING = 1.2, 3.0
_USUAL_BURN_IN = 128
_PILOT_FROM_NANOSECONDS, _SET_UP_NANOSECONDS = 8e5, 8e4
_PILOT_STEPS = 16
_PILOT_SKEW = 20.0
_PILOT_PLACES = np.arange(LANES + 1) // 2 * 2 + 1  # In fractions of the data, the same for a pair.


def sweep(job: Job) -> Array:
    """Run `job`, set its `semiring` and `partials`, and return each sequence's log-likelihood.

    Each step is rescaled by its largest density. If that is huge and belongs to a state that the
    chain cannot be in, it rounds the others away, so the job runs again without such states.
    """
    problem, chain = job.problem, job.problem.chain
    # The first steps of a left-to-right chain cannot reach its last states, which ends scaling.
    for semiring in (
        job.semirings if chain.n_states < 3 or chain.may_forget() else job.semirings[-1:]
    ):
        try:
            job.semiring, job.partials = (
                semiring,
                run_single_block(job, semiring) or _run_best_route(job, semiring),
            )
            break
        except Underflow:
            continue
    for partial in job.partials:
        if (
            partial.met_huge
            and not isinstance(problem.likelihoods, PossibleStates)
            and chain.may_have_zeros()
        ):
            recordable.give_up()
            job.problem = problem._replace(likelihoods=PossibleStates(problem, job.looks_ahead))
            return sweep(job)
    if len(job.partials) == 1:
        return job.partials[0].log_likelihood
    log_likelihood = np.zeros(len(problem.bounds) - 1)
    for partial in job.partials:
        first, own = partial.first_sequence, partial.log_likelihood
        log_likelihood[first : first + len(own)] += own
    return log_likelihood


def _run_best_route(job: Job, semiring: Semiring) -> list[PartialResult]:
    recordable.give_up()
    problem, demand = job.problem, job.demand(semiring)
    bounds, chain, n_rows = problem.bounds, problem.chain, demand.n_rows
    if plan := whole_plan(demand, bounds, 1, _TIGHT_PADDING):
        return Route(job, semiring, demand, plan).run()

    is_long = n_rows * n_parts(semiring) ** 2 >= _TRANSFER_FROM_ROWS
    transfers = is_long and chain.n_states <= _most_transfer_states(job, semiring)
    are_cheap = transfers and chain.n_states * n_parts(semiring) <= _TRANSFER_STATES
    longest = demand.longest_burn_in // 8 if are_cheap else demand.longest_burn_in
    burn_in = first_burn_in(problem, semiring, demand, longest)
    while burn_in <= longest:
        try:
            return Split(job, semiring, demand, int(burn_in)).run()
        except SlowMixing as slow:
            burn_in = slow.burn_in

    if plan := whole_plan(demand, bounds, 8 * n_rows // (len(bounds) - 1), _LOOSE_PADDING):
        return Route(job, semiring, demand, plan).run()
    if transfers and (route := Transfer(job, semiring, demand, even_plan(demand))).find_ends():
        return route.run()
    return SequentialScan(job, semiring, demand, scan_plan(demand)).run()


def _most_transfer_states(job: Job, semiring: Semiring) -> int:
    """Each state costs a forward pass in all lanes, which must beat the scans in one lane."""
    if semiring is SCALED:  # Its scan is cheap.
        return _TRANSFER_STATES
    return max(LANES // 2 if job.needs_lanes else LANES // 3, _TRANSFER_STATES // n_parts(semiring))


def first_burn_in(problem: Problem, semiring: Semiring, demand: Demand, longest: int) -> float:
    """Guess how many steps the chain needs to forget its start; infinite if over `longest`.

    Every chunk boundary is checked, so a poor guess costs time and never accuracy.
    """
    if demand.n_rows * demand.row_cost < _PILOT_FROM_NANOSECONDS:
        usual = longest >= _USUAL_BURN_IN and problem.chain.may_forget()
        return _USUAL_BURN_IN if usual else math.inf
    gaps = _pilot_gaps(problem, semiring, demand, longest) if problem.chain.may_forget() else ()
    for n_steps, gap in gaps:
        if gap >= 1e-3:
            continue
        if semiring is MAX_PLUS:  # Paths merge all at once, and some take much longer.
            return min(2 * n_steps + 32, longest)
        needed = n_steps * math.log(boundaries.TOLERANCE) / math.log(max(gap, 1e-18))
        # Of many boundaries some take much longer, and long lanes can afford to allow for that.
        return int(min(2.2 * needed, max(1.4 * needed, longest / 48))) + 8
    return math.inf


def _pilot_gaps(
    problem: Problem, semiring: Semiring, demand: Demand, longest: int
) -> Iterator[tuple[int, float]]:
    """Ever more steps, and how far apart they leave runs from two starts, at several places."""
    counts = [_PILOT_STEPS] * (longest >= _PILOT_STEPS)
    while counts and counts[-1] <= longest / 2:
        counts.append(min(4 * counts[-1], longest // 2 + 1))
    n_states, n_numbers = len(problem.start), n_parts(semiring)
    skew = math.log(_PILOT_SKEW) if semiring is MAX_PLUS else _PILOT_SKEW
    while counts:
        # One window serves all the counts that take less time than setting up another would.
        n_served = max(bisect(counts, _SET_UP_NANOSECONDS / (LANES * demand.row_cost)), 1)
        served, counts = counts[:n_served], counts[n_served:]
        places = _PILOT_PLACES * max(demand.n_rows - served[-1], 0) // LANES
        with Workspace.borrow() as workspace:
            window = Window(problem.bounds, places, served[-1], 0, 0, workspace, keep_going)
            lattice = Lattice(problem, semiring, window)
            lattice.ends[ENTERING, : n_numbers * (n_states // 2) : n_numbers, 1::2] = skew
            lattice.recurse()
            room = lattice.alpha, lattice.gamma, window.take(*boundaries.records_shape(n_states))
            gaps = [boundaries.compare_pairs(semiring, n_steps, *room) for n_steps in served]
        yield from zip(served, gaps, strict=True)
