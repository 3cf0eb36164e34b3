"""The recursions as functions of arrays, for people who bring their own emission model.

All take `startprob` of shape `(K,)`, `transmat` and `log_emission` of shape `(T, K)`.
`transmat` is `(K, K)`, dense or `scipy.sparse`, or a `(T, K, K)` stack whose entry t describes
the move into step t. `lengths` divides the T rows into independent sequences.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fasthmm import checks, engine
from fasthmm.data import read_lengths
from fasthmm.kernels.checks import SUM_TOLERANCE
from fasthmm.kernels.jit import Array
from fasthmm.kernels.prefixes import add_earlier_evidence
from fasthmm.kernels.semirings import HUGE_LOG


class ForwardResult(NamedTuple):
    log_likelihood: Array
    """log p(x) of each sequence."""
    filtered: Array
    """p(zₜ | x up to t). Rows are zero from where a sequence becomes impossible."""
    log_alpha: Array
    """log p(zₜ, x up to t)."""


class BackwardResult(NamedTuple):
    log_beta: Array
    """log p(x after t | zₜ)."""


class ForwardBackwardResult(NamedTuple):
    log_likelihood: Array
    """log p(x) of each sequence."""
    posteriors: Array
    """γₜ = p(zₜ | x)."""
    start_counts: Array
    """The sum of γ over the first steps."""
    transition_counts: Any
    """The sum of ξ over all steps; a CSR array if `transmat` is sparse."""
    pairwise: Array | None
    """ξₜ = p(zₜ₋₁, zₜ | x), which is zero at a first step; None unless asked for."""


class ViterbiResult(NamedTuple):
    log_prob: Array
    """log p(x, path) of each sequence."""
    path: Array


class Arguments(NamedTuple):
    start: Array
    transmat: Any
    log_emission: Array
    bounds: Array
    n_jobs: int | None

    def problem(self, *, every_edge: bool = False) -> engine.Problem:
        chain: engine.Chain
        if self.transmat.ndim == 3:
            chain = engine.VaryingChain(len(self.start), engine.Stack(self.transmat))
        else:
            chain = engine.ConstantChain(self.transmat, every_edge=every_edge)
        frames = engine.Table(self.log_emission)
        return engine.Problem(self.start, chain, frames, self.bounds, n_jobs=self.n_jobs)

    def time_reversed(self) -> "Arguments":
        """The problem whose forward predictions are this one's β."""
        if self.transmat.ndim == 3:
            transmat = np.roll(self.transmat[::-1], 1, axis=0).transpose(0, 2, 1)
        else:
            flipped = self.transmat.T
            transmat = flipped.tocsr() if checks.is_sparse(flipped) else flipped.copy()
        start, bounds = np.ones_like(self.start), self.bounds[-1] - self.bounds[::-1]
        return Arguments(start, transmat, self.log_emission[::-1], bounds, self.n_jobs)


def _read(startprob: Any, transmat: Any, log_emission: Any, lengths: Any, n_jobs: Any) -> Arguments:
    start = checks.as_floats(startprob, "startprob")
    if start.ndim != 1:
        raise ValueError(f"startprob must have shape (K,), but has {start.shape}")
    checks.require_distributions(start, "startprob")
    table = checks.read_log_densities(log_emission, "log_emission", len(start))
    bounds = read_lengths(lengths, len(table))
    if not checks.is_sparse(transmat):
        transmat = checks.as_floats(transmat, "transmat")
    if transmat.ndim == 3:
        checks.require_shape(transmat, "transmat", (*table.shape, len(start)), "(T, K, K)")
        _require_stochastic(transmat, bounds)
    else:
        transmat = checks.read_transmat(transmat, "transmat", len(start))
    return Arguments(start, transmat, table, bounds, checks.read_n_jobs(n_jobs))


def _require_stochastic(stack: Array, bounds: Array) -> None:
    with np.errstate(invalid="ignore"):
        good = abs(np.einsum("tij->ti", stack) - 1) <= SUM_TOLERANCE
    good[np.divmod(np.flatnonzero(stack < 0) // stack.shape[2], stack.shape[1])] = False
    good[bounds[:-1]] = True  # No move leads into a first step.
    if not good.all():
        step = int(good.argmin()) // stack.shape[1]
        checks.require_distributions(stack[step], f"transmat[{step}]")


def log_predictions(arguments: Arguments, filtered: Array | None) -> tuple[Array, Array]:
    """The log-likelihoods, and log p(zₜ, x before t) with the start probabilities left out."""
    shape, problem = arguments.log_emission.shape, arguments.problem()
    table, log_evidence = np.empty(shape), np.empty((shape[0], 1))
    log_likelihood = engine.filter_states(problem, filtered, (table, log_evidence))
    if add_earlier_evidence(log_evidence, arguments.bounds, table) > HUGE_LOG:
        # The rows were rescaled by a density that only some of their states have met.
        for rows, logs in engine.scan_logs(problem):
            table[rows] = logs
    return log_likelihood, table


def forward(
    startprob: ArrayLike,
    transmat: Any,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    n_jobs: int | None = None,
) -> ForwardResult:
    """Compute each sequence's log-likelihood, the filtered probabilities and log α."""
    arguments = _read(startprob, transmat, log_emission, lengths, n_jobs)
    filtered = np.empty(arguments.log_emission.shape)
    log_likelihood, log_alpha = log_predictions(arguments, filtered)
    with np.errstate(divide="ignore", over="ignore"):
        log_alpha += arguments.log_emission
        log_alpha[arguments.bounds[:-1]] += np.log(arguments.start)
    return ForwardResult(log_likelihood, filtered, log_alpha)


def backward(
    startprob: ArrayLike,
    transmat: Any,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    n_jobs: int | None = None,
) -> BackwardResult:
    """Compute log β, which is zero at each sequence's last step."""
    arguments = _read(startprob, transmat, log_emission, lengths, n_jobs)
    _, reversed_log_beta = log_predictions(arguments.time_reversed(), None)
    return BackwardResult(reversed_log_beta[::-1].copy())


def forward_backward(
    startprob: ArrayLike,
    transmat: Any,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    pairwise: bool = False,
    n_jobs: int | None = None,
) -> ForwardBackwardResult:
    """Compute the posteriors and the expected counts of a Baum-Welch step."""
    arguments = _read(startprob, transmat, log_emission, lengths, n_jobs)
    n_rows, n_states = arguments.log_emission.shape
    sparse = arguments.transmat if checks.is_sparse(arguments.transmat) else None
    if pairwise and sparse is not None:
        arguments = arguments._replace(transmat=sparse.toarray())
    problem = arguments.problem(every_edge=pairwise)
    posteriors = np.empty((n_rows, n_states))
    flows = np.empty((n_rows, n_states**2)) if pairwise else None
    expected = engine.expect(problem, posteriors, flows)
    engine.require_possible(problem, expected.log_likelihood, problem.bounds)
    counts = expected.chain["transitions"]
    if sparse is not None:
        sparse.data = counts[sparse.tocoo().coords] if pairwise else counts
        counts = sparse
    xi = None if flows is None else flows.reshape(n_rows, n_states, n_states)
    return ForwardBackwardResult(expected.log_likelihood, posteriors, expected.start, counts, xi)


def viterbi(
    startprob: ArrayLike,
    transmat: Any,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    n_jobs: int | None = None,
) -> ViterbiResult:
    """Find the likeliest path of each sequence."""
    arguments = _read(startprob, transmat, log_emission, lengths, n_jobs)
    problem, path = arguments.problem(), np.empty(len(arguments.log_emission), np.int64)
    log_prob = engine.decode(problem, path)
    engine.require_possible(problem, log_prob, problem.bounds)
    return ViterbiResult(log_prob, path)
