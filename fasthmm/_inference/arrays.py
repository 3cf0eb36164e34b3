"""The recursions as functions of arrays, for people who bring their own emission model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fasthmm import _engine as engine
from fasthmm._data import checks, read_lengths
from fasthmm._docstrings import shared_parameters
from fasthmm._inference.batches import Batch, read_batch
from fasthmm._kernels.checks import SUM_TOLERANCE
from fasthmm._kernels.forward import add_earlier_evidence
from fasthmm._kernels.semirings import HUGE_LOG
from fasthmm._typing import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array, sparray, spmatrix


class ForwardResult(NamedTuple):
    """What `forward` returns, as a named tuple.

    Attributes
    ----------
    log_likelihood : ndarray of shape (n_sequences,)
        log p(x) of each sequence.
    filtered : ndarray of shape (T, K)
        p(zₜ | x up to t). Rows are zero from where a sequence becomes impossible.
    log_alpha : ndarray of shape (T, K)
        log p(zₜ, x up to t).

    Examples
    --------
    >>> model = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
    >>> result = fasthmm.forward(*model, np.log([[0.2, 0.6], [0.5, 0.1]]))
    >>> result.filtered[0].round(2).tolist()
    [0.25, 0.75]
    """

    log_likelihood: Array
    filtered: Array
    log_alpha: Array


class BackwardResult(NamedTuple):
    """What `backward` returns, as a named tuple.

    Attributes
    ----------
    log_beta : ndarray of shape (T, K)
        log p(x after t | zₜ).

    Examples
    --------
    >>> model = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
    >>> result = fasthmm.backward(*model, np.log([[0.2, 0.6], [0.5, 0.1]]))
    >>> np.exp(result.log_beta).round(2).tolist()
    [[0.46, 0.14], [1.0, 1.0]]
    """

    log_beta: Array


class ForwardBackwardResult(NamedTuple):
    """What `forward_backward` returns, as a named tuple.

    Attributes
    ----------
    log_likelihood : ndarray of shape (n_sequences,)
        log p(x) of each sequence.
    posteriors : ndarray of shape (T, K)
        γₜ = p(zₜ | x).
    start_counts : ndarray of shape (K,)
        The sum of γ over the first steps.
    transition_counts : ndarray or csr_array of shape (K, K)
        The sum of ξ over all steps. It is sparse if `transmat` is.
    pairwise : ndarray of shape (T, K, K), or None
        ξₜ = p(zₜ₋₁, zₜ | x), which is zero at a first step. It is None unless asked for.

    Examples
    --------
    >>> model = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
    >>> result = fasthmm.forward_backward(*model, np.log([[0.2, 0.6], [0.5, 0.1]]))
    >>> result.transition_counts.round(2).tolist()
    [[0.51, 0.01], [0.17, 0.31]]
    """

    log_likelihood: Array
    posteriors: Array
    start_counts: Array
    transition_counts: Array | csr_array
    pairwise: Array | None


class ViterbiResult(NamedTuple):
    """What `viterbi` returns, as a named tuple.

    Attributes
    ----------
    log_prob : ndarray of shape (n_sequences,)
        log p(x, path) of each sequence.
    path : ndarray of shape (T,)
        The states of the likeliest path.

    Examples
    --------
    >>> model = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
    >>> result = fasthmm.viterbi(*model, np.log([[0.2, 0.6], [0.5, 0.1]]))
    >>> result.path.tolist(), np.exp(result.log_prob).round(3).tolist()
    ([0, 0], [0.045])
    """

    log_prob: Array
    path: Array


ForwardResult.__module__ = BackwardResult.__module__ = "fasthmm"
ForwardBackwardResult.__module__ = ViterbiResult.__module__ = "fasthmm"


class Arguments(NamedTuple):
    """The checked arguments of an array function."""

    start: Array
    transmat: Any
    log_emission: Array
    bounds: Array
    n_jobs: int | None
    batch: Batch | None = None

    def as_given(self, rows: Any, padding: float = 0) -> Any:
        """A result for each row, in the form that the log-densities came in."""
        return rows if self.batch is None or rows is None else self.batch.parted(rows, padding)

    def problem(self, *, every_edge: bool = False) -> engine.Problem:
        chain: engine.Chain
        if self.transmat.ndim == 3:
            chain = engine.VaryingChain(len(self.start), engine.Stack(self.transmat))
        else:
            chain = engine.ConstantChain(self.transmat, every_edge=every_edge)
        likelihoods = engine.Table(self.log_emission)
        return engine.Problem(self.start, chain, likelihoods, self.bounds, n_jobs=self.n_jobs)

    def time_reversed(self) -> Arguments:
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
    is_plain = type(log_emission) is np.ndarray and log_emission.ndim == 2
    if is_plain or (found := read_batch(log_emission, lengths, len(start))) is None:
        table, batch = checks.read_log_densities(log_emission, "log_emission", len(start)), None
    else:
        table, batch = found
        lengths, transmat = batch.lengths, batch.stacked_transitions(transmat, len(start))
    bounds = read_lengths(lengths, len(table))
    if not checks.is_sparse(transmat):
        transmat = checks.as_floats(transmat, "transmat")
    if transmat.ndim == 3:
        checks.require_shape(transmat, "transmat", (*table.shape, len(start)), "(T, K, K)")
        _require_stochastic(transmat, bounds)
    else:
        transmat = checks.read_transmat(transmat, "transmat", len(start))
    return Arguments(start, transmat, table, bounds, checks.read_n_jobs(n_jobs), batch)


def _require_stochastic(stack: Array, bounds: Array) -> None:
    with np.errstate(invalid="ignore"):
        good = abs(np.einsum("tij->ti", stack) - 1) <= SUM_TOLERANCE
    good[np.divmod(np.flatnonzero(stack < 0) // stack.shape[2], stack.shape[1])] = False
    good[bounds[:-1]] = True  # No transition leads into a first step.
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


@shared_parameters
def forward(
    startprob: ArrayLike,
    transmat: ArrayLike | sparray | spmatrix,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    n_jobs: int | None = None,
) -> ForwardResult:
    """Compute each sequence's log-likelihood, the filtered probabilities and log α.

    Parameters
    ----------
    startprob, transmat, log_emission, lengths, n_jobs

    Returns
    -------
    ForwardResult
        With the fields `log_likelihood`, `filtered` and `log_alpha`.

    Examples
    --------
    >>> model = [0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]]
    >>> log_emission = np.log([[0.5, 0.1], [0.4, 0.3], [0.1, 0.6]])
    >>> np.exp(fasthmm.forward(*model, log_emission).log_likelihood).round(5).tolist()
    [0.03628]
    """
    arguments = _read(startprob, transmat, log_emission, lengths, n_jobs)
    filtered = np.empty(arguments.log_emission.shape)
    log_likelihood, log_alpha = log_predictions(arguments, filtered)
    with np.errstate(divide="ignore", over="ignore"):
        log_alpha += arguments.log_emission
        log_alpha[arguments.bounds[:-1]] += np.log(arguments.start)
    log_alpha = arguments.as_given(log_alpha, -np.inf)
    return ForwardResult(log_likelihood, arguments.as_given(filtered), log_alpha)


@shared_parameters
def backward(
    startprob: ArrayLike,
    transmat: ArrayLike | sparray | spmatrix,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    n_jobs: int | None = None,
) -> BackwardResult:
    """Compute log β, which is zero at each sequence's last step.

    This runs the forward recursion on the reversed sequences, with the transposed matrix, which is
    the same arithmetic. The backward pass of `forward_backward` cannot serve: it scales β by α, and
    so has no β where a state or a sequence is impossible.

    Parameters
    ----------
    startprob, transmat, log_emission, lengths, n_jobs

    Returns
    -------
    BackwardResult
        With the field `log_beta`.

    Examples
    --------
    >>> model = [0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]]
    >>> log_emission = np.log([[0.5, 0.1], [0.4, 0.3], [0.1, 0.6]])
    >>> np.exp(fasthmm.backward(*model, log_emission).log_beta[1]).round(2).tolist()
    [0.25, 0.4]
    """
    arguments = _read(startprob, transmat, log_emission, lengths, n_jobs)
    _, reversed_log_beta = log_predictions(arguments.time_reversed(), None)
    return BackwardResult(arguments.as_given(reversed_log_beta[::-1].copy(), -np.inf))


@shared_parameters
def forward_backward(
    startprob: ArrayLike,
    transmat: ArrayLike | sparray | spmatrix,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    pairwise: bool = False,
    n_jobs: int | None = None,
) -> ForwardBackwardResult:
    """Compute the posteriors and the expected counts of a Baum-Welch step.

    Parameters
    ----------
    startprob, transmat, log_emission, lengths
    pairwise : bool
        Whether to return ξ for every step, as an array of shape (T, K, K).
    n_jobs

    Returns
    -------
    ForwardBackwardResult
        With the fields `log_likelihood`, `posteriors`, `start_counts`, `transition_counts` and
        `pairwise`.

    Examples
    --------
    >>> model = [0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]]
    >>> log_emission = np.log([[0.5, 0.1], [0.4, 0.3], [0.1, 0.6]])
    >>> fasthmm.forward_backward(*model, log_emission).posteriors[0].round(2).tolist()
    [0.88, 0.12]
    """
    arguments = _read(startprob, transmat, log_emission, lengths, n_jobs)
    n_rows, n_states = arguments.log_emission.shape
    sparse = arguments.transmat if checks.is_sparse(arguments.transmat) else None
    if pairwise and sparse is not None:
        arguments = arguments._replace(transmat=sparse.toarray())
    problem = arguments.problem(every_edge=pairwise)
    posteriors = np.empty((n_rows, n_states))
    by_edge = np.empty((n_rows, n_states**2)) if pairwise else None
    expected = engine.expect(problem, posteriors, by_edge)
    engine.require_possible(problem, expected.log_likelihood, problem.bounds)
    counts = expected.chain["transitions"]
    if sparse is not None:
        sparse.data = counts[sparse.tocoo().coords] if pairwise else counts
        counts = sparse
    xi = None if by_edge is None else by_edge.reshape(n_rows, n_states, n_states)
    posteriors, xi = arguments.as_given(posteriors), arguments.as_given(xi)
    return ForwardBackwardResult(expected.log_likelihood, posteriors, expected.start, counts, xi)


@shared_parameters
def viterbi(
    startprob: ArrayLike,
    transmat: ArrayLike | sparray | spmatrix,
    log_emission: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    n_jobs: int | None = None,
) -> ViterbiResult:
    """Find the likeliest path of each sequence.

    Parameters
    ----------
    startprob, transmat, log_emission, lengths, n_jobs

    Returns
    -------
    ViterbiResult
        With the fields `log_prob` and `path`.

    Examples
    --------
    >>> model = [0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]]
    >>> log_emission = np.log([[0.5, 0.1], [0.4, 0.3], [0.1, 0.6]])
    >>> fasthmm.viterbi(*model, log_emission).path.tolist()
    [0, 0, 1]
    """
    arguments = _read(startprob, transmat, log_emission, lengths, n_jobs)
    problem, path = arguments.problem(), np.empty(len(arguments.log_emission), np.int64)
    log_prob = engine.decode(problem, path)
    engine.require_possible(problem, log_prob, problem.bounds)
    return ViterbiResult(log_prob, arguments.as_given(path, -1))
