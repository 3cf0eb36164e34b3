"""Semi-Markov chains: the passes of `kernels.stays` over the data, a chunk of rows at a time.

Sequences are shared among threads, but none is split. A backward pass leaves a checkpoint at each
chunk, from which the chunk runs again when the forward pass needs it.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fasthmm._engine.chains import ConstantChain, as_numbers
from fasthmm._engine.plan import single_block_cuts
from fasthmm._engine.problem import LENGTHS, Chain, Problem, Statistics, add_statistics
from fasthmm._engine.tables import log_densities, weighted_statistics, windows
from fasthmm._engine.threads import Poll, keep_going, run_tasks
from fasthmm._engine.workspace import Workspace, aligned_empty
from fasthmm._kernels.likelihoods import exponentiate
from fasthmm._kernels.semirings import MAX_PLUS, WIDE, Semiring, n_parts
from fasthmm._kernels.stays import (
    FIRST,
    LAST,
    Carry,
    Counts,
    Pass,
    Records,
    draw_stays,
    follow_best_stays,
    run_stays,
)
from fasthmm._kernels.transitions import INTO, OUT_OF
from fasthmm._simd import layout, recordable
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

Result = TypeVar("Result")

CHUNK_ENTRIES = 2**20  # Rows times states.
MARGIN = 60 * math.log(2)  # A stay is dropped if it can never come closer to the others, in logs.
_TASK_ENTRIES, _MOST_TASKS = 2**14, 16
_CALL_TERMS = 2**27  # At most, so that Ctrl-C works.
_NO_ROWS, _NO_SHIFTS = np.empty((0, 0)), np.empty(0)
_NO_RECORDS = Records(_NO_ROWS, _NO_ROWS, _NO_ROWS)


class StayChain(Chain):
    """Switches between states, and stays whose lengths have any distribution.

    Its statistics are "transitions", the switches, and `LENGTHS`: `[order, k, n]` counts the stays
    of 1 + n rows that are censored at `order` ends. "midway" counts the first states if the chain
    begins so.

    Parameters
    ----------
    switches : The matrix, as `ConstantChain` takes it.
    log_tables : For a number of lengths, the logs of the `(3, K, number)` tables of the kernels.
    usual : A length that few stays exceed.
    limit : The longest stay that is possible, if there is one.
    log_gains : For each state, the most that an older stay can gain on a younger.
    midway : Whether the first stay began before the first row, at a random time.
    """

    def __init__(
        self,
        switches: Any,
        log_tables: Callable[[int], Array],
        usual: int,
        limit: int | None,
        log_gains: Array,
        midway: bool,
    ) -> None:
        self.switches, self.log_tables, self.log_gains = (
            ConstantChain(switches),
            log_tables,
            log_gains,
        )
        self.n_states, self.limit, self.midway = switches.shape[0], limit or 2**62, midway
        # Those of a plain chain that takes as long, where states overlap. The search goes by it.
        self.n_edges = 64 * (self.n_states * (16 + self.n_states) + usual // 4)
        self.first_size = 1 << (min(usual, self.limit) + 2 * LANES).bit_length()
        self._logs = {self.first_size: log_tables(self.first_size)}
        self._tables: dict[tuple[Semiring, int], Array] = {}

    def logs(self, size: int) -> Array:
        """`log_tables`, for `first_size` times a power of two. Shorter ones begin the same."""
        if size not in self._logs:
            logs = self.log_tables(size)
            logs[..., : size // 2] = self.logs(size // 2)
            self._logs[size] = logs
        return self._logs[size]

    def tables(self, semiring: Semiring, size: int) -> Array:
        if (semiring, size) not in self._tables:
            logs = np.full((3, self.n_states, size + LANES), -math.inf)
            logs[..., :size] = self.logs(size)[..., ::-1]
            if semiring is WIDE:
                lanes = logs.reshape(-1, 1, LANES)
                numbers = np.empty((len(lanes), 2, LANES))
                exponentiate(WIDE, lanes, np.empty((0, LANES)), numbers)
                logs = numbers.reshape(3, self.n_states, -1, 2, LANES).swapaxes(2, 3)
            self._tables[semiring, size] = logs.reshape(3, -1, size + LANES)
        return self._tables[semiring, size]

    def as_pass(self, semiring: Semiring, direction: int, start: Array, margin: float) -> Pass:
        if self.midway:  # Over the mean stay, with which the table of order 2 begins.
            start = start / np.exp(self.logs(self.first_size)[2, :, 0])
        ends = [(as_numbers(semiring, start), int(self.midway))]
        ends.append((as_numbers(semiring, np.ones(self.n_states)), 1))
        opening, closing = ends if direction == INTO else ends[::-1]
        tolerances = -(self.log_gains + margin) / (math.log(2) if semiring is WIDE else 1)
        switches, tables = self.switches.edge_form(semiring), self.tables(semiring, self.first_size)
        return Pass(direction, switches, tables, self.limit, tolerances, *opening, *closing)


class Rows(NamedTuple):
    """A chunk of the data, as `run_stays` takes it."""

    marks: Array
    emission: Array
    shifts: Array


def as_rows(semiring: Semiring, table: Array, marks: Array) -> Rows:
    """From a table of log-densities."""
    cuts = single_block_cuts(n_rows := len(table))
    lanes, tops = np.empty((cuts[1], table.shape[1], LANES)), np.empty((cuts[1], LANES))
    numbers = np.empty((cuts[1], n_parts(semiring) * table.shape[1], LANES))
    layout.gather(table, cuts, 0, lanes)
    exponentiate(semiring, lanes, tops, numbers)
    layout.scatter(numbers, cuts, emission := np.empty((n_rows, numbers.shape[1])))
    return Rows(marks, emission, tops.T.ravel()[:n_rows])


def read_rows(
    problem: Problem, semiring: Semiring, begin: int, end: int, take: Callable[..., Array]
) -> Rows:
    """The rows `begin:end`, in memory from `take`."""
    _, chain, likelihoods, bounds, _, _ = problem
    n_numbers = n_parts(semiring) * chain.n_states
    emission, shifts = take(end - begin, n_numbers), take(end - begin, 1)
    for window in windows(bounds, begin, end, chain.n_states + n_numbers + likelihoods.width):
        logs, tops = window.buffer(chain.n_states), window.buffer(1)
        likelihoods.log_density(window, likelihoods.read(window), logs)
        numbers = window.buffer(n_numbers) if semiring is WIDE else logs
        exponentiate(semiring, logs, tops[:, 0].reshape(-1, LANES), numbers)
        layout.scatter(numbers, window.cuts - begin, emission)
        layout.scatter(tops, window.cuts - begin, shifts)
    marks = np.zeros(end - begin, np.int8)
    near = bounds[bounds.searchsorted(begin) : bounds.searchsorted(end, "right")] - begin
    marks[near[near < end - begin]] = FIRST
    marks[near[near > 0] - 1] |= LAST
    return Rows(marks, emission, shifts[:, 0])


class Runner:
    """A pass in one direction, with tables that grow as long as its stays need."""

    def __init__(
        self,
        chain: StayChain,
        start: Array,
        semiring: Semiring = WIDE,
        direction: int = INTO,
        margin: float = MARGIN,
    ) -> None:
        recordable.give_up()
        self.chain, self.semiring = chain, semiring
        self.model = chain.as_pass(semiring, direction, start, margin)
        n_numbers, places = n_parts(semiring) * chain.n_states, 2 * chain.first_size
        stays = aligned_empty(n_numbers * places).reshape(n_numbers, places)
        clock = np.zeros(chain.n_states + 2, np.int64)
        self.carry = Carry(stays, clock, np.zeros((3, n_numbers)))

    @property
    def size(self) -> int:
        """The lengths that its tables have."""
        return self.carry.stays.shape[1] // 2

    @property
    def longest(self) -> int:
        """No stay that it has kept was longer."""
        return self.carry.clock.item(-1) + 1

    def saved(self) -> Carry:
        return Carry(*(each.copy() for each in self.carry))

    def resume(self, saved: Carry) -> None:
        self.carry = Carry(*(each.copy() for each in saved))
        self.model = self.model._replace(tables=self.chain.tables(self.semiring, self.size))

    def run(
        self,
        rows: Rows,
        records: Records = _NO_RECORDS,
        *,
        rescales: bool = True,
        best_lengths: Array | None = None,
        counts: Counts | None = None,
        poll: Poll = keep_going,
    ) -> Counts | None:
        """Go on through `rows`. Returns `counts`, whose lengths may have grown."""
        step, n_rows, n_states = 0, len(rows.marks), self.chain.n_states
        inputs = rows.marks, rows.emission, rows.shifts if rescales else _NO_SHIFTS
        while step < n_rows:
            poll()
            if self.longest >= self.size:  # A ring stays valid if it is repeated.
                self.resume(self.carry._replace(stays=np.tile(self.carry.stays, 2)))
            if counts is not None and (n_new := self.size + LANES - counts.lengths.shape[2]) > 0:
                counts = counts._replace(
                    lengths=np.pad(counts.lengths, [(0, 0)] * 2 + [(n_new, 0)])
                )
            end = min(step + _CALL_TERMS // (n_states * (self.size + n_states)) + 1, n_rows)
            outputs = records, best_lengths, counts
            step = run_stays(self.semiring, self.model, self.carry, *inputs, step, end, *outputs)
        return counts

    def log_predictions(self, rows: Rows) -> Array:
        """Go on through `rows`, and return log p(state | the earlier rows)."""
        table = np.empty((len(rows.marks), self.chain.n_states))
        self.run(rows, _NO_RECORDS._replace(log_predicted=table))
        return table

    def log_stays(self) -> tuple[Array, Array]:
        """The log-weight of each state and age after the latest row, and the order of each age."""
        stays, clock, _ = self.carry
        now, oldest = clock[-2], clock[:-2, None]
        starts = np.arange(now, oldest.min() - 1, -1)
        mantissas, exponents = (stays[part::2, starts % stays.shape[1]] for part in range(2))
        kept = starts >= oldest
        logs = np.log(np.where(kept, mantissas, 1)) + np.where(kept, exponents, -np.inf) * np.log(2)
        return logs, (starts < LANES) * self.model.opening_order


def _chunks(problem: Problem, begin: int, end: int) -> list[tuple[int, int]]:
    size = max(CHUNK_ENTRIES // problem.chain.n_states, 1)
    return list(pairwise([*range(begin, end, size), end]))


def _by_task(problem: Problem, work: Callable[[int, int, Poll], Result]) -> list[Result]:
    """`work(begin, end, poll)` for runs of whole sequences, the same for any thread count."""
    bounds, n_rows = problem.bounds, problem.bounds.item(-1)
    count = min(n_rows * problem.chain.n_states // _TASK_ENTRIES, _MOST_TASKS, len(bounds) - 1)
    if count <= 1:
        return [work(0, n_rows, keep_going)]
    cuts = np.unique(bounds[bounds.searchsorted(np.arange(count + 1) * n_rows // count)]).tolist()
    return run_tasks(
        lambda i, poll: work(cuts[i], cuts[i + 1], poll), len(cuts) - 1, problem.n_jobs
    )


def _add_by_sequence(problem: Problem, begin: int, by_row: Array, sums: Array) -> None:
    first, end = problem.bounds.searchsorted([begin + 1, begin + len(by_row)])
    with np.errstate(over="ignore"):
        cuts = np.maximum(problem.bounds[first - 1 : end] - begin, 0)
        sums[first - 1 : end] += np.add.reduceat(by_row, cuts)


def runner_of(problem: Problem, *settings: Any) -> Runner:
    """With the `settings` that `Runner` takes after the start."""
    assert isinstance(problem.chain, StayChain)
    return Runner(problem.chain, problem.start, *settings)


def _pass_over(
    problem: Problem, runner: Runner, chunks: list[tuple[int, int]], sums: Array, poll: Poll
) -> Iterator[None]:
    """Add the chunks' parts of the log-likelihoods to `sums`, with a pause after each."""
    with Workspace.borrow() as workspace:
        for begin, end in chunks:
            workspace.rewind()
            rows = read_rows(problem, runner.semiring, begin, end, workspace.take)
            runner.run(rows, poll=poll)
            _add_by_sequence(problem, begin, rows.shifts, sums)
            yield


def score(problem: Problem) -> Array:
    """The log-likelihood of each sequence."""
    sums = np.zeros(len(problem.bounds) - 1)

    def work(begin: int, end: int, poll: Poll) -> None:
        list(_pass_over(problem, runner_of(problem), _chunks(problem, begin, end), sums, poll))

    _by_task(problem, work)
    return sums


def longest_stay(problem: Problem, semiring: Semiring, direction: int, margin: float) -> int:
    """A length beyond which no stay comes within `margin` of the others, in logs."""
    runner, n_rows = runner_of(problem, semiring, direction, margin), problem.bounds.item(-1)
    chunks = _chunks(problem, 0, n_rows)[:: 1 if direction == INTO else -1]
    list(_pass_over(problem, runner, chunks, np.zeros(len(problem.bounds) - 1), keep_going))
    return runner.longest


def log_predictions(problem: Problem, runner: Runner | None = None) -> Iterator[tuple[int, Array]]:
    """First rows, and from each a table of log p(state | the earlier rows)."""
    runner = runner or runner_of(problem)
    for begin, end in _chunks(problem, 0, problem.bounds.item(-1)):
        rows = read_rows(problem, WIDE, begin, end, lambda *shape: np.empty(shape))
        rows.marks[:] &= FIRST  # So that `runner` can go on past the last row.
        yield begin, runner.log_predictions(rows)


def condition(log_predicted: Array, densities: Array) -> tuple[Array, Array]:
    """The filter at each row, and log p(row | the earlier rows). Impossible rows get 0 and -inf."""
    # NumPy reduces short rows far faster in this order.
    log_predicted, densities = np.asfortranarray(log_predicted), np.asfortranarray(densities)
    relevant = np.where(log_predicted > -np.inf, densities, -np.inf)
    shifts = np.nan_to_num(relevant.max(axis=1, keepdims=True), neginf=0)
    logs = log_predicted + (relevant - shifts)
    tops = np.nan_to_num(logs.max(axis=1, keepdims=True), neginf=0)
    with np.errstate(divide="ignore", under="ignore"):
        filtered = np.exp(logs - tops)
        totals = filtered.sum(axis=1, keepdims=True)
        filtered = np.divide(filtered, np.maximum(totals, 1), order="C")
        return filtered, (shifts + tops + np.log(totals))[:, 0]


def filtered_rows(
    problem: Problem, runner: Runner | None = None
) -> Iterator[tuple[slice, Array, Array, Array]]:
    """Stretches of rows with their `log_predictions`, and the results of `condition`."""
    _, chain, likelihoods, bounds, _, _ = problem
    for begin, table in log_predictions(problem, runner):
        end = begin + len(table)
        densities = log_densities(likelihoods, chain.n_states, bounds, begin, end)
        yield slice(begin, end), table, *condition(table, densities)


def filter_states(
    problem: Problem, filtered: Array | None, predictions: tuple[Array, Array] | None
) -> Array:
    """As `algorithms.filter_states`."""
    sums = np.zeros(len(problem.bounds) - 1)
    for rows, predicted, probabilities, evidence in filtered_rows(problem):
        _add_by_sequence(problem, rows.start, evidence, sums)
        if filtered is not None:
            filtered[rows] = probabilities
        if predictions is not None:
            predictions[0][rows], predictions[1][rows, 0] = predicted, evidence
    return sums


class _Smoothed(NamedTuple):
    """A chunk that the backward pass has been through. Its arrays last until the next."""

    begin: int
    model: Pass
    rows: Rows
    records: Records
    best_lengths: Array | None


def _backward(
    problem: Problem, semiring: Semiring, begin: int, end: int, sums: Array, poll: Poll
) -> Iterator[_Smoothed]:
    """The chunks from first to last. Their parts of the log-likelihoods are added to `sums`."""
    runner = runner_of(problem, semiring, OUT_OF, MARGIN if semiring is WIDE else 0.0)
    chunks, checkpoints = _chunks(problem, begin, end), [runner.saved()]
    for _ in _pass_over(problem, runner, chunks[:0:-1], np.zeros_like(sums), poll):
        checkpoints.append(runner.saved())
    longest = runner.size
    with Workspace.borrow() as workspace:
        for first, last in chunks:
            workspace.rewind()
            runner.resume(checkpoints.pop())
            rows = read_rows(problem, semiring, first, last, workspace.take)
            leaving, other = (workspace.take(*rows.emission.shape) for _ in range(2))
            records = Records(other if semiring is WIDE else _NO_ROWS, leaving, _NO_ROWS)
            best_lengths = None if semiring is WIDE else other
            runner.run(rows, records, best_lengths=best_lengths, poll=poll)
            _add_by_sequence(problem, first, rows.shifts, sums)
            longest = max(longest, runner.size)  # A stay may come from the chunk before.
            model = runner.model._replace(tables=runner.chain.tables(semiring, longest))
            yield _Smoothed(first, model, rows, records, best_lengths)


def decode(problem: Problem, path: Array) -> Array:
    """As `algorithms.decode`."""
    sums = np.zeros(len(problem.bounds) - 1)

    def work(begin: int, end: int, poll: Poll) -> None:
        walker = np.zeros(2, np.int64)
        for first, model, rows, records, lengths in _backward(
            problem, MAX_PLUS, begin, end, sums, poll
        ):
            states = np.empty(len(rows.marks), np.int64)
            follow_best_stays(MAX_PLUS, model, rows.marks, records.leaving, lengths, walker, states)
            path[first : first + len(states)] = states

    _by_task(problem, work)
    return sums


def draw_paths(problem: Problem, rng: np.random.Generator, paths: Array) -> Array:
    """Fill the rows of `paths` with draws from the posterior, and return the log-likelihoods."""
    sums, walkers = np.zeros(len(problem.bounds) - 1), np.zeros((len(paths), 6))
    for first, model, rows, records, _ in _backward(
        problem, WIDE, 0, paths.shape[1], sums, keep_going
    ):
        n_rows = len(rows.marks)
        for some in range(0, len(paths), count := CHUNK_ENTRIES // n_rows + 1):
            own = walkers[some : some + count]
            uniforms, drawn = (
                rng.random((len(own), n_rows, 2)),
                np.empty((len(own), n_rows), np.int64),
            )
            draw_stays(WIDE, model, rows.marks, rows.emission, records, uniforms, own, drawn)
            paths[some : some + count, first : first + n_rows] = drawn
    return sums


class Counter:
    """The forward pass of an E-step, which keeps γ of the rows that a stay may still cover."""

    def __init__(self, runner: Runner) -> None:
        n_states, self.runner = runner.chain.n_states, runner
        self.starts, self.switches = np.zeros(n_states), runner.chain.switches.new_counts(WIDE)
        self.lengths, self.pending = np.zeros((3, n_states, 0)), np.zeros((n_states, 0))

    def count(self, rows: Rows, records: Records, weights: Array, poll: Poll = keep_going) -> Array:
        """Go on through rows with a backward pass's records. Returns the γ that is now final."""
        (n_states, n_pending), n_rows, clock = (
            self.pending.shape,
            len(weights),
            self.runner.carry.clock,
        )
        lead = max(int(clock[-2] - clock[:-2].min()) + 1, n_pending) + LANES
        gamma = np.zeros((n_states, lead + n_rows + LANES))
        gamma[:, lead - n_pending : lead] = self.pending
        sums = self.starts, self.switches["transitions"], self.lengths, gamma, lead
        counts = Counts(records.entering, records.leaving, weights, *sums)
        grown = self.runner.run(rows, rescales=False, counts=counts, poll=poll)
        self.lengths, clock = (grown or counts).lengths, self.runner.carry.clock
        n_open = 0 if rows.marks[-1] & LAST else int(clock[-2] - clock[:-2].min()) + 1
        end = lead + n_rows - min(n_open, n_pending + n_rows)
        self.pending = gamma[:, end : lead + n_rows].copy()
        return gamma[:, lead - n_pending : end].T

    def statistics(self) -> Statistics:
        chain = self.runner.chain
        lengths = self.lengths[..., -LANES - 1 :: -1][..., : self.runner.longest].copy()
        sums = {LENGTHS: lengths, "midway": self.starts * chain.midway}
        return chain.switches.finish(WIDE, self.switches) | sums


def normalised(gamma: Array) -> Array:
    """Rounding drifts along a sequence. An impossible one has zeros."""
    totals = np.einsum("tk->t", gamma)[:, None]
    return gamma / np.where(totals > 0, totals, 1.0)


def _count_all(
    problem: Problem, begin: int, end: int, counter: Counter, sums: Array, poll: Poll
) -> Iterator[tuple[slice, Array]]:
    """Stretches of rows with their weighted γ."""
    bounds, weights = problem.bounds, problem.weights
    for first, _, rows, records, _ in _backward(problem, WIDE, begin, end, sums, poll):
        by_row = np.ones(len(rows.marks))
        if len(weights):
            by_row = weights[bounds.searchsorted(np.arange(len(by_row)) + first, "right") - 1]
        gamma = counter.count(rows, records, by_row, poll)
        yield slice(begin, begin + len(gamma)), gamma
        begin += len(gamma)


def smooth(problem: Problem, posteriors: Array | None, path: Array | None) -> Array:
    """As `algorithms.smooth`."""
    sums = np.zeros(len(problem.bounds) - 1)

    def work(begin: int, end: int, poll: Poll) -> None:
        for rows, gamma in _count_all(problem, begin, end, Counter(runner_of(problem)), sums, poll):
            if posteriors is not None:
                posteriors[rows] = normalised(gamma)
            if path is not None:
                path[rows] = gamma.argmax(axis=1)

    _by_task(problem, work)
    return sums


def expect(
    problem: Problem, posteriors: Array | None
) -> tuple[Array, Array, Statistics, Statistics]:
    """The fields of `algorithms.Expectations`."""
    _, chain, likelihoods, bounds, _, _ = problem
    sums, no_extra = np.zeros(len(bounds) - 1), np.zeros(chain.n_states)

    def work(begin: int, end: int, poll: Poll) -> tuple[Array, Statistics, Statistics]:
        counter, emission = Counter(runner_of(problem)), likelihoods.new_statistics()
        for rows, gamma in _count_all(problem, begin, end, counter, sums, poll):
            if posteriors is not None:
                posteriors[rows] = normalised(gamma)
            own = weighted_statistics(likelihoods, bounds, gamma, no_extra, rows=rows)
            add_statistics(emission, own)
        return counter.starts, counter.statistics(), emission

    (starts, counts, emission), *others = _by_task(problem, work)
    for more in others:
        starts += more[0]
        add_statistics(counts, more[1])
        add_statistics(emission, more[2])
    return sums, starts, counts, emission
