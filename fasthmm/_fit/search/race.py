"""Runs of EM that compete on the same data, and are dropped once they cannot win."""

from collections.abc import Callable, Iterable

import numpy as np

from fasthmm._fit.em import EM, Run
from fasthmm._fit.search.ties import Ties
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations

FIRST_STEPS = 3  # That every candidate gets.
_MOST_STEPS = 100
_SETTLED = 0.01  # A gain over two steps below which a candidate has arrived.
_HORIZON = 10  # A candidate is dropped if this many times its latest gain would not catch up.
_CLOSE = 3.0  # Or come this close, from where a run that crawls may still win.
_SAME = 0.1  # Optima that are closer than this count as one.
_MOST_KEPT = 16


class Race:
    """The `leader` has the highest objective, of those runs that do not owe theirs to `ties`."""

    leader: Run
    _em: EM | None = None

    def __init__(
        self, source: Observations, ties: Ties, n_iter: int, watch: Callable[[Run, bool], None]
    ) -> None:
        """`watch` is told of every step, and whether it has reached a new height."""
        self.source, self.ties, self.watch = source, ties, watch
        self.n_steps, self.n_passes = min(n_iter, _MOST_STEPS), 0
        self.finished: list[Run] = []  # By falling objective.
        self.objectives: list[float] = []  # Of all runs so far.
        self.unit = source.mean_weight
        self._settled = _SETTLED * self.unit * max(source.n_rows / 50_000, 1)
        self._bar = self._top = -np.inf  # What a run must reach to lead, and what one has reached.

    def enter(self, models: Iterable[Model]) -> bool:
        """Run them, and say whether the lead has gone to another optimum."""
        runs = [self._run(model) for model in models]
        before = self.leader.objective if self.finished else -np.inf
        for run in runs:
            run.advance(min(FIRST_STEPS, self.n_steps), watch=self._after_step)
        for run in sorted(runs, key=lambda run: -run.objective):
            if not self._is_over(run):
                run.advance(self.n_steps, watch=self._after_step)
            self.admit(run)
        return not self._are_same(before, self.leader.objective)

    def _run(self, model: Model) -> Run:
        self._em = self._em or EM(model, self.source, self.ties.free)
        return Run(model, self._em, accelerated=True)

    def admit(self, run: Run) -> None:
        """Rank a run that has ended."""
        if not self.finished or self._takes_lead(run):
            self.leader = run
            audit = self.ties.audit(run.model)
            self.ties.have_mattered |= audit.holds_outcome
            self._bar = -np.inf if audit.is_suspect else run.objective
        self.n_passes += run.n_passes
        self.objectives.append(run.objective)
        self.finished = sorted([*self.finished, run], key=lambda run: -run.objective)[:_MOST_KEPT]

    def count_agreeing(self) -> int:
        return sum(self._are_same(each, self.leader.objective) for each in self.objectives)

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
            return run.objective > leader.objective
        if any(self._are_same(run.objective, each) for each in self.objectives):
            return False  # It has lost before.
        if run.objective > leader.objective:
            return not self.ties.overrules(leader.model, run.model)
        return self.ties.overrules(run.model, leader.model)

    def _after_step(self, run: Run) -> bool:
        self.watch(run, run.objective > self._top)
        self._top = max(self._top, run.objective)
        return self._is_over(run)

    def _is_over(self, run: Run) -> bool:
        if len(run.history) < FIRST_STEPS:
            return False
        gain, deficit = abs(run.objective - run.history[-3]), self._bar - run.objective
        has_joined_leader = 0 <= deficit < _SAME * self.unit / 2 and gain < 3 * _SAME * self.unit
        has_hope = gain >= self._settled and _HORIZON * gain >= deficit - _CLOSE * self.unit
        return has_joined_leader or not has_hope
