"""Runs of EM that compete on the same data, and are dropped once they cannot win."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable

import numpy as np

from fasthmm._engine.threads import Poll, run_tasks
from fasthmm._fit.em import EM, Run, Stop
from fasthmm._fit.search.ties import Audit, Ties
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations

FIRST_STEPS = 3  # That every candidate gets.
_MOST_STEPS = 100
_SETTLED = 0.01  # A gain over two steps below which a candidate has arrived.
HORIZON = 10.0  # A candidate is dropped if this many times its latest gain would not catch up.
_CLOSE = 3.0  # Or come this close, from where a run that crawls may still win.
_SAME = 0.1  # Optima that are closer than this count as one.
_MOST_KEPT = 16
# Runs go side by side where their steps repay a thread, and are too short to use several.
_MOST_ABREAST, _LEAST_ENTRIES, _MOST_ROWS = 8, 6000, 2**16


class Race:
    """The `leader` has the highest objective, of those runs that do not owe theirs to `ties`."""

    leader: Run
    audit: Audit  # Of the first run that reached the leader's optimum.
    _em: EM | None = None

    def __init__(
        self, source: Observations, ties: Ties, n_iter: int, watch: Callable[[Run, int, bool], None]
    ) -> None:
        """`watch` is told of the steps of a run, and whether it has reached a new height."""
        self.source, self.ties, self.watch = source, ties, watch
        self.n_steps, self.n_passes = min(n_iter, _MOST_STEPS), 0
        self.finished: list[Run] = []  # By falling objective.
        self.objectives: list[float] = []  # Of all runs so far, in rising order.
        self.unit = source.mean_weight
        # It decides which runs are dropped, so it must not depend on threads or on Dask.
        is_middling = _LEAST_ENTRIES / ties.model.n_states <= source.n_rows <= _MOST_ROWS
        self.n_abreast = _MOST_ABREAST if is_middling else 1
        self._n_jobs = source.n_jobs if is_middling and type(source) is Observations else 1
        self._settled = _SETTLED * self.unit * max(source.n_rows / 10_000, 1)
        self._bar = self._top = -np.inf  # What a run must reach to lead, and what one has reached.

    def enter(self, models: Iterable[Model]) -> bool:
        """Run them, and say whether the lead has gone to another optimum."""
        runs = [self._run(model) for model in models]
        if not runs:
            return False
        before = self.leader.objective if self.finished else -np.inf
        self._advance(runs, FIRST_STEPS)
        runs.sort(key=_rounded_objective, reverse=True)
        while runs:
            # The first to finish gives the others an objective to reach.
            count = self.n_abreast if self.finished else 1
            self._advance(runs[:count], self.n_steps)
            for run in runs[:count]:
                self.admit(run)
            del runs[:count]
        return not self._are_same(before, self.leader.objective)

    def _run(self, model: Model) -> Run:
        self._em = self._em or EM(model, self.source, self.ties.free)
        return Run(model, self._em, accelerated=True)

    def admit(self, run: Run) -> None:
        """Rank a run that has ended."""
        if not self.finished or self._takes_lead(run):
            if not (self.finished and self._are_same(run.objective, self.leader.objective)):
                self.audit = self.ties.audit(run.model)
                self.ties.have_mattered |= self.audit.holds_outcome
            self.leader = run
            self._bar = -np.inf if self.audit.is_suspect else run.objective
        self.n_passes += run.n_passes
        insort(self.objectives, run.objective)
        insort(self.finished, run, key=lambda run: -_rounded_objective(run))
        del self.finished[_MOST_KEPT:]

    def count_agreeing(self) -> int:
        """The runs that confirm the leader. That many have slid onto the same ties says nothing."""
        return 1 if self.audit.holds_outcome else self._count_near(self.leader.objective)

    def _count_near(self, objective: float) -> int:
        low, high = objective - _SAME * self.unit, objective + _SAME * self.unit
        return bisect_left(self.objectives, high) - bisect_right(self.objectives, low)

    def runners_up(self, margin: float) -> list[Run]:
        """The leader, and the other optima that are at most `margin` below it."""
        chosen, least = [self.leader], self.leader.objective - margin * self.unit
        for run in self.finished:
            if least < run.objective < chosen[-1].objective - _SAME * self.unit:
                chosen.append(run)
        return chosen

    def _are_same(self, one: float, other: float) -> bool:
        return abs(one - other) < _SAME * self.unit

    def _takes_lead(self, run: Run) -> bool:
        leader = self.leader
        if self._are_same(run.objective, leader.objective) or run.objective < self._bar:
            return _rounded_objective(run) > _rounded_objective(leader)
        if self._count_near(run.objective) > 0:
            return False  # It has lost before.
        if run.objective > leader.objective:
            return not self.ties.overrules(leader.model, run.model)
        return self.ties.overrules(run.model, leader.model)

    def _advance(self, runs: list[Run], n_steps: int) -> None:
        stop = Stop(
            least_progress=self._settled,
            rival=self._bar,
            horizon=HORIZON,
            margin=_CLOSE * self.unit,
            same=_SAME * self.unit / 2,
        )

        def advance(index: int, poll: Poll) -> None:
            def watch(run: Run, n_steps: int) -> None:
                poll()
                self.watch(run, n_steps, run.objective > self._top)
                self._top = max(self._top, run.objective)

            runs[index].advance(min(n_steps, self.n_steps), stop, watch)

        run_tasks(advance, len(runs), self._n_jobs)


def _rounded_objective(run: Run) -> float:
    """The objective without its last digits, so that rounding does not choose among equal runs."""
    return float(f"{run.objective:.11g}")
