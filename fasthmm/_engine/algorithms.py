"""What the engine computes: log-likelihoods, filters, Viterbi paths, posteriors and the E-step.

Each function runs a `Job`, which collects its results from the windows as `sweep` fills them.
A semi-Markov chain has the same functions in `stays`, and one along transcripts in `transcripts`.
"""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fasthmm._engine import stays, transcripts
from fasthmm._engine.job import Job, PartialResult
from fasthmm._engine.lattice import Lattice
from fasthmm._engine.problem import UNWEIGHTED, Problem, Statistics, add_statistics
from fasthmm._engine.stays import StayChain
from fasthmm._engine.sweep import sweep
from fasthmm._engine.tables import PossibleStates
from fasthmm._engine.transcripts import TranscribedChain
from fasthmm._engine.window import Window
from fasthmm._kernels.checks import first_outside
from fasthmm._kernels.forward import log_predictions
from fasthmm._kernels.posteriors import add_start_counts, normalise
from fasthmm._kernels.semirings import MAX_PLUS, SCALED, WIDE, Semiring
from fasthmm._kernels.substates import add_up_substates
from fasthmm._kernels.viterbi import backtrace, choose_likeliest
from fasthmm._simd import layout, recordable
from fasthmm._typing import Array

_ANY = -1  # In place of a state.


def score(problem: Problem) -> Array:
    """The log-likelihood of each sequence."""
    if type(problem.chain) is TranscribedChain:
        return transcripts.score(problem)
    return stays.score(problem) if type(problem.chain) is StayChain else sweep(Job(problem))


def _by_state(problem: Problem, window: Window, probabilities: Array) -> Array:
    """A buffer of the chain's states, added up into those that users see."""
    if (n_substates := problem.chain.n_substates) == 1:
        return probabilities
    sums = window.buffer(probabilities.shape[1] // n_substates)
    add_up_substates(probabilities, sums)
    return sums


def filter_states(
    problem: Problem,
    filtered: Array | None = None,
    predictions: tuple[Array, Array] | None = None,
) -> Array:
    """Like `score`, and fill the tables that are given.

    `filtered` is p(stateₜ | observations up to t). `predictions` are the `(T, K)` and `(T, 1)`
    results of `kernels.forward.log_predictions`, in which K counts all substates.
    """
    if type(problem.chain) is StayChain:
        return stays.filter_states(problem, filtered, predictions)
    job = Filtering(problem, filtered, predictions)
    log_likelihood, so_far = sweep(job), job.problem.likelihoods
    if not isinstance(so_far, PossibleStates):
        return log_likelihood
    # A huge density may also lie on paths that a later row rules out. From that row on, the
    # filter is the one that never took those paths.
    in_the_end = PossibleStates(problem, looks_ahead=True)
    job = Filtering(problem._replace(likelihoods=in_the_end), None, None)
    if filtered is None:
        return sweep(job)
    job.filtered = np.empty_like(filtered)
    log_likelihood, settled = sweep(job), (in_the_end.possible == so_far.possible).all(axis=1)
    filtered[settled] = job.filtered[settled]
    return log_likelihood


class Filtering(Job):
    """Fills the tables of `filter_states` that are not None."""

    n_buffers, n_passes, needs_lanes = 3, 2, True
    looks_ahead = False

    def __init__(
        self, problem: Problem, filtered: Array | None, predictions: tuple[Array, Array] | None
    ) -> None:
        self.problem, self.filtered, self.predictions = problem, filtered, predictions

    def make_room(self, lattice: Lattice) -> None:
        if self.predictions is not None:
            lattice.predicted = lattice.window.buffer(lattice.alpha.shape[1])

    def collect(self, lattice: Lattice, block: int, partial: PartialResult) -> None:
        semiring, window = lattice.semiring, lattice.window
        values = window.buffer(lattice.n_states)
        if self.filtered is not None:
            normalise(semiring, lattice.alpha[1:], values)
            window.scatter(_by_state(self.problem, window, values), self.filtered)
        if self.predictions is not None:
            evidence = window.buffer(1)
            inputs = (lattice.predicted, lattice.scales, lattice.shifts, lattice.restarts)
            log_predictions(semiring, *inputs, values, evidence)
            window.scatter(values, self.predictions[0])
            window.scatter(evidence, self.predictions[1])


def decode(problem: Problem, path: Array) -> Array:
    """Fill in the likeliest path, and return its joint log-probability for each sequence."""
    if type(problem.chain) is StayChain:
        return stays.decode(problem, path)
    if type(problem.chain) is TranscribedChain:
        return transcripts.decode(problem, path)
    if problem.chain.n_substates > 1:
        problem = problem.with_single_start()
    return sweep(_Decoding(problem, path))


class _Decoding(Job):
    semirings = (MAX_PLUS,)
    n_passes = 2
    needs_lanes = True
    longest_burn_in_after = 64  # It only makes the guess at a lane's last state a good one.

    def __init__(self, problem: Problem, path: Array) -> None:
        self.problem, self.path = problem, path[:, None]

    def initialize(self, semiring: Semiring, partial: PartialResult) -> None:
        partial.path_ends = {}

    def collect(self, lattice: Lattice, block: int, partial: PartialResult) -> None:
        # These two have served their purpose, and are still in the cache.
        window, states, scratch = lattice.window, lattice.scales, lattice.end_weights
        wanted = partial.path_ends[block][1] if block in partial.path_ends else _ANY
        partial.path_ends[block] = backtrace(
            lattice.transitions,
            lattice.alpha,
            lattice.restarts,
            window.cuts,
            window.begin,
            window.end,
            wanted,
            scratch,
            states,
        )
        own = states[window.begin + 1 : window.end + 1]
        if (n_substates := self.problem.chain.n_substates) > 1:
            np.floor(own / n_substates, out=own)
        layout.scatter(own, window.cuts, self.path)

    def join(
        self, partials: list[PartialResult], run_again: Callable[[int, PartialResult], None]
    ) -> None:
        """From the last block to the first, each must end where the next one needs it to."""
        wanted = _ANY
        for partial in reversed(partials):
            for block in sorted(partial.path_ends, reverse=True):
                if wanted not in (_ANY, partial.path_ends[block][1]):
                    partial.path_ends[block] = _ANY, wanted
                    run_again(block, partial)
                wanted = partial.path_ends[block][0]


class Expectations(NamedTuple):
    """The result of an E-step."""

    log_likelihood: Array  # Of each sequence, unweighted.
    start: Array  # Σ γ over the first steps.
    chain: Statistics  # What the chain sums of ξ.
    emission: Statistics  # What the emission family sums under γ.


def smooth(
    problem: Problem,
    posteriors: Array | None = None,
    path: Array | None = None,
    *,
    in_fit: bool = False,
) -> Array:
    """Fill in γ, or its likeliest state at each step, and return the log-likelihoods.

    `in_fit` prefers the kernels that EM steps use, so that a first fit compiles no others.
    """
    if len(problem.weights):
        problem = problem._replace(weights=UNWEIGHTED)
    if type(problem.chain) is StayChain:
        return stays.smooth(problem, posteriors, path)
    if type(problem.chain) is TranscribedChain:
        return transcripts.smooth(problem, posteriors, path)
    job = _Smoothing(problem, posteriors, path)
    job.prefers_transfers = in_fit
    return sweep(job)


def expect(
    problem: Problem, posteriors: Array | None = None, pairwise: Array | None = None
) -> Expectations:
    """One E-step, which also fills `posteriors` with γ and `pairwise` with ξ if they are given.

    `pairwise` is `(T, edges)` and needs a chain that is not dense.
    """
    if type(problem.chain) is StayChain:
        return Expectations(*stays.expect(problem, posteriors))
    if type(problem.chain) is TranscribedChain:
        return Expectations(*transcripts.expect(problem, posteriors))
    weighted = len(problem.weights) > 0
    if weighted:  # The kernels have room for weights up to one.
        heaviest = problem.weights.max() or 1.0
        problem = problem._replace(weights=problem.weights / heaviest)
    job = _Expecting(problem, posteriors)
    job.pairwise = pairwise
    log_likelihood, total = sweep(job), job.partials[0]
    for partial in job.partials[1:]:
        total.start += partial.start
        add_statistics(total.chain, partial.chain)
        add_statistics(total.emission, partial.emission)
    chain = problem.chain.finish(job.semiring, total.chain)
    if problem.chain.n_substates > 1:
        starts = np.empty(len(total.start) // problem.chain.n_substates)
        add_up_substates(total.start.reshape(1, -1, 1), starts.reshape(1, -1, 1))
        total.start = starts
    if weighted and heaviest != 1:
        for sums in (total.start, *chain.values(), *total.emission.values()):
            recordable.scale(sums, heaviest)
    return Expectations(log_likelihood, total.start, chain, total.emission)


class _Smoothing(Job):
    n_buffers, n_passes, needs_xi = 2, 3, False
    needs_lanes = runs_backward = True
    longest_burn_in_after = sys.maxsize

    def __init__(self, problem: Problem, posteriors: Array | None, path: Array | None = None):
        self.problem, self.posteriors, self.path = problem, posteriors, path

    def make_room(self, lattice: Lattice) -> None:
        if self.needs_xi or lattice.semiring is WIDE:
            lattice.gamma = lattice.window.buffer(len(self.problem.start))
        else:
            lattice.gamma = lattice.emission

    def collect(self, lattice: Lattice, block: int, partial: PartialResult) -> None:
        window = lattice.window
        gamma = _by_state(self.problem, window, lattice.gamma)
        own = gamma[window.begin : window.end]
        if self.path is not None:
            states = window.buffer(1)
            choose_likeliest(own, states[window.begin :])
            window.scatter(states, self.path[:, None])
        if self.posteriors is not None:
            normalise(SCALED, own, own)  # Rounding has drifted along the lane.
            window.scatter(gamma, self.posteriors)


class _Expecting(_Smoothing):
    n_buffers, n_passes, needs_xi = 3, 4, True
    pairwise: Array | None = None

    def statistics_bytes(self, semiring: Semiring) -> int:
        return 8 * (self.problem.chain.n_statistics() + self.problem.likelihoods.n_statistics)

    def initialize(self, semiring: Semiring, partial: PartialResult) -> None:
        start, chain, likelihoods, _, _, _ = self.problem
        partial.start = recordable.zeros(len(start))
        partial.chain, partial.emission = chain.new_counts(semiring), likelihoods.new_statistics()

    def collect(self, lattice: Lattice, block: int, partial: PartialResult) -> None:
        window, gamma = lattice.window, lattice.gamma
        add_start_counts(gamma, lattice.restarts, window.begin, window.end, partial.start)
        self.problem.chain.count(lattice, partial.chain)
        self.problem.likelihoods.accumulate(window, lattice.observed, gamma, partial.emission)
        if self.pairwise is not None:
            window.scatter(self.problem.chain.xi(lattice), self.pairwise)
        if self.posteriors is not None:
            super().collect(lattice, block, partial)


class ImpossibleSequence(ValueError):
    """A sequence has probability zero under the model."""


class _Locating(Job):
    """Finds in each window the first row that no path reaches."""

    semirings = (MAX_PLUS,)
    needs_lanes, looks_ahead = True, False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.rows: list[int] = []

    def collect(self, lattice: Lattice, block: int, partial: PartialResult) -> None:
        window = lattice.window
        own = slice(window.begin, window.end)
        rows = window.rows()[own]
        dead = (lattice.scales[1:, 0][own] == -math.inf) & (rows >= window.cuts[:-1])
        self.rows += np.sort(rows[dead])[:1].tolist()


def require_possible(problem: Problem, log_likelihood: Array, bounds: Array) -> None:
    """Raise if any log-likelihood is -inf. `bounds` are the sequences as the user knows them."""
    if first_outside(log_likelihood, -math.inf, math.inf) < 0:
        return
    if type(problem.chain) is TranscribedChain:
        index = int(log_likelihood.argmin())
        at = int(bounds.searchsorted(problem.bounds[index], "right")) - 1
        reason = transcripts.why_impossible(problem, index)
        raise ImpossibleSequence(f"transcripts[{at}] does not fit sequence {at}: {reason}")
    job = _Locating(problem)
    if type(problem.chain) is StayChain:
        for rows, _, _, evidence in stays.filtered_rows(problem):
            job.rows += (rows.start + np.flatnonzero(evidence == -math.inf)[:1]).tolist()
    else:
        sweep(job)
    if not job.rows:
        raise ImpossibleSequence("the log-likelihood is below the range of float64")
    row = min(job.rows)
    sequence = int(bounds.searchsorted(row, "right")) - 1
    raise ImpossibleSequence(
        f"sequence {sequence} has probability zero under the model: it becomes impossible at "
        f"step {row - bounds[sequence]} (row {row} of the data), where no state that the "
        "chain can be in emits that observation"
    )
