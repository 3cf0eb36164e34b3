"""What queries of a semi-Markov model need beyond the engine's recursions."""

import math
from collections import deque
from typing import Any

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._engine import Likelihoods, Window, Wrapped, stays
from fasthmm._inference.filtering import ChunkedFilter
from fasthmm._kernels.semirings import MAX_PLUS, WIDE
from fasthmm._kernels.stays import FIRST, LAST, Carry, Records
from fasthmm._kernels.transitions import INTO, OUT_OF
from fasthmm._model import discrete
from fasthmm._model.model import Model
from fasthmm._typing import Array
from fasthmm.transitions import Constant
from fasthmm.transitions.start import FreeStart

_LEAST_LOG = -690.0  # Of a transition's probability.


def run_to_end(chunked: ChunkedFilter) -> stays.Runner:
    """The stays after the last row."""
    problem = chunked.whole
    chunked.observed.possible(problem, engine.score(problem))
    runner = stays.runner_of(problem)
    deque(stays.log_predictions(problem, runner), maxlen=0)
    return runner


def forecast_states(
    model: Model, runner: stays.Runner, steps: int, paths: Array, rng: Any
) -> Array:
    """The probabilities of the states after the last row. `paths` receives draws of them."""
    n_states = runner.chain.n_states
    if len(paths):
        logs, orders = runner.log_stays()
        logs += runner.chain.logs(runner.size)[orders + 1, :, np.arange(len(orders))].T
        drawn = discrete.draw(
            np.exp(logs - logs.max()).ravel(), np.zeros(len(paths), np.int64), rng
        )
        longer = np.empty((len(paths), steps + 1), np.int64)
        longer[:, 0], ages = np.divmod(drawn, len(orders))
        part: Any = model.transitions
        part.walk_on(ages, orders[ages], rng.random(longer.shape), longer)
        paths[:] = longer[:, 1:]
    nothing = stays.as_rows(WIDE, np.zeros((1, n_states)), np.zeros(1, np.int8))
    return np.exp(runner.log_predictions(stays.Rows(*(x.repeat(steps, axis=0) for x in nothing))))


def for_best_paths(chunked: ChunkedFilter, margin: float) -> tuple[ChunkedFilter, bool]:
    """`by_age`, with all paths within `margin` of the best in logs; and whether it has all."""
    n_ages = stays.longest_stay(chunked.whole, MAX_PLUS, INTO, margin)
    limit: int = stays.runner_of(chunked.whole).chain.limit
    return by_age(chunked, n_ages), n_ages >= min(limit, np.diff(chunked.whole.bounds).max())


def for_all_but_one_row(chunked: ChunkedFilter) -> ChunkedFilter:
    """`by_age`, with the stays that matter if any one row is left out.

    The part of such a stay before that row matters to the forward pass, and the rest to the
    backward pass.
    """
    parts = (stays.longest_stay(chunked.whole, WIDE, way, stays.MARGIN) for way in (INTO, OUT_OF))
    return by_age(chunked, sum(parts) + 1)


def by_age(chunked: ChunkedFilter, n_ages: int) -> ChunkedFilter:
    """The same model as a Markov chain, with a substate for each age of a stay up to `n_ages`.

    A stay that began before the first row has substates of its own, so that no path is doubled.
    """
    problem, family = chunked.whole, chunked.model.emission
    chain = stays.runner_of(problem).chain
    n_states, n_orders = chain.n_states, 1 + chain.midway
    n_ages = min(n_ages, chain.limit, int(np.diff(problem.bounds).max()))
    count = n_orders * n_ages
    what = f"the transitions of {n_states:,} states with stays of {n_ages:,} rows"
    checks.require_room(8 * n_states**2 * count, what, "Give a max_duration.")
    tables = chain.log_tables(n_ages + 1).swapaxes(0, 1)
    lasting = tables[:, 1 : n_orders + 1]
    with np.errstate(invalid="ignore"):
        logs = np.array([tables[:, :n_orders, :-1], lasting[..., 1:]]) - lasting[..., :-1]
    logs[1, ..., -1] = -np.inf
    ending, staying = np.where(logs > -np.inf, np.exp(np.fmax(logs, _LEAST_LOG)), 0.0)
    start = np.zeros((n_states, n_orders, n_ages))
    start[:, -1, 0] = problem.start
    transitions = Constant(_as_matrix(ending.ravel(), staying.ravel(), chain.switches.transmat))
    transitions.n_substates = count
    emission = family.replace(likelihoods=lambda *data: _Repeated(family.likelihoods(*data), count))
    model = Model(start.size, FreeStart(start.ravel()), transitions, emission)
    aged = ChunkedFilter(model, chunked.observed)
    if (logs[logs > -np.inf] < _LEAST_LOG).any():  # Raising those has done no harm if both agree.
        exact, found = engine.score(problem), engine.score(aged.whole)
        if (found > exact + 1e-9 + 1e-12 * abs(exact)).any():
            raise ValueError(
                "the data needs a stay whose length has a chance below 1e-300, which this query "
                "cannot handle; score, predict and predict_proba can"
            )
    return aged


def _as_matrix(ending: Array, staying: Array, switches: Array) -> Any:
    from scipy.sparse import csr_array, diags_array, kron

    count = len(ending) // len(switches)
    to_first = csr_array(np.ones((count, 1))) @ csr_array(np.eye(1, count))
    matrix = diags_array(ending) @ kron(csr_array(switches), to_first, "csr")
    matrix = csr_array(matrix + diags_array(staying[:-1], offsets=1, shape=matrix.shape))
    matrix.eliminate_zeros()
    matrix.sort_indices()
    return matrix


class _Repeated(Wrapped):
    """`likelihoods`, with each state's density in all its substates."""

    def __init__(self, likelihoods: Likelihoods, count: int) -> None:
        super().__init__(likelihoods)
        self.count = count

    def probability(self, window: Window, observed: Any, out: Array) -> bool:
        return False

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        own = window.buffer(out.shape[1] // self.count)
        self.likelihoods.log_density(window, observed, own)
        out.reshape(len(out), -1, self.count, out.shape[2])[:] = own[:, :, None]


class StayFilter:
    """The state of a stream: the stays after the last row, and those before its `lag + 1` rows."""

    def __init__(self, model: Model, lag: int) -> None:
        part = model.transitions
        self.part = (part.midway() if model.start.follows_transitions else part).lasting()
        self.start, self.lag = model.start_weights(), lag
        self.latest: Carry | None = None  # None before the first row.
        self.earlier: Carry | None = None
        self.densities = np.empty((0, model.n_states))

    def _runner(self, carry: Carry | None, direction: int = INTO) -> stays.Runner:
        chain: Any = self.part.chain(None)
        runner = stays.Runner(chain, self.start, WIDE, direction)
        if carry is not None:
            runner.resume(carry)
        return runner

    def resumed(self) -> stays.Runner:
        """A runner that goes on from the last row, and leaves this filter as it is."""
        return self._runner(self.latest)

    @staticmethod
    def _rows(densities: Array, carry: Carry | None) -> stays.Rows:
        marks = np.zeros(len(densities), np.int8)
        marks[0] = FIRST * (carry is None)
        return stays.as_rows(WIDE, densities, marks)

    def take_in(self, densities: Array) -> tuple[Array, Array]:
        """The results of `stays.condition`. An impossible row leaves it as it was."""
        runner = self.resumed()
        predicted = runner.log_predictions(self._rows(densities, self.latest))
        filtered, evidence = stays.condition(predicted, densities)
        if evidence.min() == -math.inf:
            return filtered, evidence
        self.latest = runner.carry
        if self.lag:
            kept = np.concatenate([self.densities, densities])
            if len(old := kept[: -self.lag - 1]):
                runner = self._runner(self.earlier)
                runner.run(self._rows(old, self.earlier))
                self.earlier = runner.carry
            self.densities = kept[-self.lag - 1 :].copy()
        return filtered, evidence

    def smoothed(self) -> Array:
        """The posteriors of the rows that are kept."""
        rows = self._rows(self.densities, self.earlier)
        rows.marks[-1] |= LAST
        self._runner(self.earlier).run(rows)  # Rescales them to a likelihood of one.
        entering, leaving = np.empty((2, *rows.emission.shape))
        records = Records(entering, leaving, np.empty((0, 0)))
        self._runner(None, OUT_OF).run(rows, records, rescales=False)
        counter = stays.Counter(self._runner(self.earlier))
        return stays.normalised(counter.count(rows, records, np.ones(len(rows.marks))))
