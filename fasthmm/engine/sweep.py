"""Run a job over all rows, by the quickest route that is exact for this model and data."""

from typing import NamedTuple

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Underflow
from fasthmm.engine.margins import first_margin
from fasthmm.engine.plan import even_plan, relay_plan, whole_plan
from fasthmm.engine.routes.relay import Relay, relay_one_window
from fasthmm.engine.routes.split import Split, Unmixed
from fasthmm.engine.routes.transfer import MOST_STATES, Transfer
from fasthmm.engine.routes.whole import Route
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import Semiring, n_parts

# Up to these, planning would take longer than the work.
_FEW_ROWS, _FEW_PRODUCTS = 2048, 200_000
_TRANSFER_FROM_ROWS = 20_000
# The padding that whole sequences may cost, against margins and against the slower routes.
_TIGHT_PADDING, _LOOSE_PADDING = 1.2, 3.0


class Outcome(NamedTuple):
    ring: Semiring
    log_likelihood: Array
    shares: list[Share]


def sweep(job: Job) -> Outcome:
    chain = job.problem.chain
    # The first steps of a left-to-right chain cannot reach its last states, which ends scaling.
    for ring in job.rings if chain.n_states < 3 or chain.may_forget() else job.rings[-1:]:
        try:
            shares = _run_best_route(job, ring)
            break
        except Underflow:
            continue
    if len(shares) == 1:
        return Outcome(ring, shares[0].log_likelihood, shares)
    log_likelihood = np.zeros(len(job.problem.bounds) - 1)
    for share in shares:
        log_likelihood[share.first_sequence :][: len(share.log_likelihood)] += share.log_likelihood
    return Outcome(ring, log_likelihood, shares)


def _run_best_route(job: Job, ring: Semiring) -> list[Share]:
    problem = job.problem
    bounds, chain = problem.bounds, problem.chain
    n_rows = bounds.item(-1)
    if n_rows <= _FEW_ROWS and n_rows * (chain.n_edges + problem.frames.cost) < _FEW_PRODUCTS:
        return [relay_one_window(job, ring, n_rows)]

    demand = job.demand(ring)
    if plan := whole_plan(demand, bounds, 1, _TIGHT_PADDING):
        return Route(job, ring, plan).run()

    transfers = chain.n_states * n_parts(ring) <= MOST_STATES and n_rows >= _TRANSFER_FROM_ROWS
    widest = demand.widest_margin // 8 if transfers else demand.widest_margin
    margin = first_margin(problem, ring, demand, widest)
    while margin <= widest:
        try:
            return Split(job, ring, demand, int(margin)).run()
        except Unmixed as unmixed:
            margin = unmixed.margin

    if plan := whole_plan(demand, bounds, 8 * n_rows // (len(bounds) - 1), _LOOSE_PADDING):
        return Route(job, ring, plan).run()
    if transfers and (route := Transfer(job, ring, even_plan(demand))).find_edges():
        return route.run()
    return Relay(job, ring, relay_plan(demand)).run()
