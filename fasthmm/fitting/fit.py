"""From a model with unset parameters to a fitted one."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fasthmm import checks
from fasthmm.engine import ImpossibleSequence
from fasthmm.fitting.em import Run, Source, em_step
from fasthmm.fitting.monitor import ConvergenceMonitor, ProgressBar
from fasthmm.fitting.order import in_order
from fasthmm.fitting.search import Race, search
from fasthmm.fitting.starts import Starts, hedged
from fasthmm.model import Model
from fasthmm.observations import Observations

__all__ = ["Fit", "Source"]

_SAMPLE_ROWS, _ROWS_PER_STATE, _MOST_SAMPLE_ROWS = 8192, 800, 32768
_GROWTH = 8  # From one sample to the next.
_SAMPLE_VALUES, _LEAST_ROWS = 2**20, 50  # The most in any sample, unless a state gets too few rows.
_MOST_FINALISTS = 3
_SAMPLING_NOISE = 10.0  # A lead in log-likelihood that more data may yet overturn.


@dataclass
class Fit:
    """One fit. `best` is always a valid model or None, so that an interrupt loses little."""

    template: Model  # Checked and adapted, with None for what is to be initialised.
    source: Source
    free: Set[str]
    monitor: ConvergenceMonitor
    n_iter: int
    n_init: int | None
    random_state: Any
    best: Model | None = None

    _bar: ProgressBar = field(init=False, repr=False)

    def run(self) -> Model:
        with ProgressBar(self.monitor) as self._bar:
            if self.template.unset():
                self._fit_from_scratch()
            elif self._can_count():
                self._count(self.template, self.free)
            else:
                self._finish(Run(self.template, self.source, self.free, accelerated=False))
        assert self.best is not None
        return self.best

    def _can_count(self) -> bool:
        is_known = self.n_iter > 0 and self.source.all_labelled
        _, transitions, emission = self.template
        return is_known and transitions.closed_form and emission.closed_form

    def _count(self, model: Model, names: Set[str]) -> None:
        objective, self.best = em_step(model, self.source, names)
        self.monitor.report(objective)
        self.monitor._solved = True
        self._bar.advance(objective)

    def _fit_from_scratch(self) -> None:
        template, rng = self.template, checks.read_random_state(self.random_state)
        n_rows = int(np.clip(_ROWS_PER_STATE * template.n_states, _SAMPLE_ROWS, _MOST_SAMPLE_ROWS))
        sample = self._sample(n_rows, rng)
        most_rows = max(_SAMPLE_VALUES // sample.data.n_columns, _LEAST_ROWS * template.n_states)
        if sample.n_rows > 2 * most_rows:
            sample = self._sample(most_rows, rng)
        starts = Starts(template, sample, rng)
        self.best = starts.neutral
        if self._can_count():
            self._count(starts.neutral, self.free | starts.unset)
            return
        if self._search_may_matter(starts):
            self._finish_best(self._searched(starts, most_rows), starts)
        else:
            start = next(iter(starts))
            self._finish(Run(start, self.source, self.free, accelerated=starts.sets_emission))
        if starts.sets_emission and starts.known is None:
            self.best = in_order(self.best, template)

    def _sample(self, n_rows: int, rng: np.random.Generator) -> Observations:
        """All the data, if a sample would save little."""
        return self.source.sample(2 * n_rows if self.source.n_rows <= 2 * n_rows else n_rows, rng)

    def _search_may_matter(self, starts: Starts) -> bool:
        if self.n_iter == 0 or self.n_init == 1:
            return False
        if not starts.sets_emission:
            return "transmat" in starts.unset and starts.n_states > 1
        states_are_known = starts.n_states == 1 or self.source.all_labelled
        return not (states_are_known and self.template.emission.closed_form)

    def _searched(self, starts: Starts, most_rows: int) -> Race:
        """Search on a sample, then let the best few meet on ever larger ones."""

        def watch(run: Run, is_highest: bool) -> None:
            if is_highest:
                self.best = run.model if run.source is self.source else self._carried(run, starts)
            self._bar.advance(run.objective * self.source.n_rows / run.source.n_rows)

        race = Race(starts.sample, self.free, self.n_iter, watch)
        try:
            search(race, starts, self.n_init)
            n_rows = race.sample.n_rows
            while race.sample is not self.source and n_rows < most_rows:
                finalists = race.distinct(_SAMPLING_NOISE)[:_MOST_FINALISTS]
                n_rows = min(n_rows * _GROWTH, most_rows)
                race = Race(self._sample(n_rows, starts.rng), self.free, self.n_iter, watch)
                race.enter(self._carried(run, starts) for run in finalists)
        except ImpossibleSequence:
            self.source.expect(starts.neutral)  # Says where in the user's own sequences.
            raise
        return race

    def _carried(self, run: Run, starts: Starts) -> Model:
        return hedged(run.model, starts.neutral, self.free, run.source.n_rows)

    def _finish_best(self, race: Race, starts: Starts) -> None:
        """Finish the winner, or the next in line if a state collapses on the last stretch."""
        for rank, run in enumerate(race.distinct()[:_MOST_FINALISTS]):
            if rank:
                self.monitor._reset()
            if race.sample is not self.source:
                start = self._carried(run, starts)
                run = Run(start, self.source, self.free, accelerated=True)
            elif type(self.monitor) is not ConvergenceMonitor:  # Its rule may stop a run sooner.
                run = Run(run.start, self.source, self.free, accelerated=True)
            self._finish(run)
            if race.is_sound(run.model):
                return

    def _finish(self, run: Run) -> None:
        """Take a run on all the data to its end, in the monitor's sight."""

        def is_done(run: Run) -> bool:
            self.best = run.model
            self.monitor.report(run.objective)
            self._bar.advance(run.objective)
            return self.monitor.converged

        self.best = run.model
        for objective in run.history:
            self.monitor.report(objective)
        if not (run.history and self.monitor.converged):
            run.advance(self.n_iter, is_done)
