"""Run a job over all rows, by the quickest route that is exact for this model and data."""

import numpy as np

from fasthmm.engine.job import Job, Share
from fasthmm.engine.lattice import Underflow
from fasthmm.engine.margins import first_margin
from fasthmm.engine.plan import even_plan, relay_plan, whole_plan
from fasthmm.engine.routes.lone import run_if_small
from fasthmm.engine.routes.relay import Relay
from fasthmm.engine.routes.split import Split, Unmixed
from fasthmm.engine.routes.transfer import MOST_STATES, Transfer
from fasthmm.engine.routes.whole import Route
from fasthmm.engine.tables import PossibleStates
from fasthmm.kernels.jit import Array
from fasthmm.kernels.semirings import Semiring, n_parts

_TRANSFER_FROM_ROWS = 20_000
# The padding that whole sequences may cost, against margins and against the slower routes.
_TIGHT_PADDING, _LOOSE_PADDING = 1.2, 3.0


def sweep(job: Job) -> Array:
    """The log-likelihood of each sequence. The job's `ring` and `shares` say how it was found.

    Each step is rescaled by its largest density. If that is huge and belongs to a state that the
    chain cannot be in, it rounds the others away, so the job runs again without such states.
    """
    log_likelihood, problem = _run(job), job.problem
    for share in job.shares:
        if share.met_huge and problem.chain.may_have_zeros():
            job.problem = problem._replace(frames=PossibleStates(problem, job.looks_ahead))
            return _run(job)
    return log_likelihood


def _run(job: Job) -> Array:
    chain = job.problem.chain
    # The first steps of a left-to-right chain cannot reach its last states, which ends scaling.
    for ring in job.rings if chain.n_states < 3 or chain.may_forget() else job.rings[-1:]:
        try:
            job.ring, job.shares = ring, run_if_small(job, ring) or _run_best_route(job, ring)
            break
        except Underflow:
            continue
    if len(job.shares) == 1:
        return job.shares[0].log_likelihood
    log_likelihood = np.zeros(len(job.problem.bounds) - 1)
    for share in job.shares:
        first, own = share.first_sequence, share.log_likelihood
        log_likelihood[first : first + len(own)] += own
    return log_likelihood


def _run_best_route(job: Job, ring: Semiring) -> list[Share]:
    problem, demand = job.problem, job.demand(ring)
    bounds, chain, n_rows = problem.bounds, problem.chain, demand.n_rows
    if plan := whole_plan(demand, bounds, 1, _TIGHT_PADDING):
        return Route(job, ring, demand, plan).run()

    transfers = chain.n_states * n_parts(ring) <= MOST_STATES and n_rows >= _TRANSFER_FROM_ROWS
    widest = demand.widest_margin // 8 if transfers else demand.widest_margin
    margin = first_margin(problem, ring, demand, widest)
    while margin <= widest:
        try:
            return Split(job, ring, demand, int(margin)).run()
        except Unmixed as unmixed:
            margin = unmixed.margin

    if plan := whole_plan(demand, bounds, 8 * n_rows // (len(bounds) - 1), _LOOSE_PADDING):
        return Route(job, ring, demand, plan).run()
    if transfers and (route := Transfer(job, ring, demand, even_plan(demand))).find_edges():
        return route.run()
    return Relay(job, ring, demand, relay_plan(demand)).run()
