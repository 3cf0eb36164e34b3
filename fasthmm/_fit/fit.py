"""From a model with unset parameters to a fitted one."""

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, cast

import numpy as np

from fasthmm._data import checks
from fasthmm._engine import ImpossibleSequence
from fasthmm._fit import semi_markov
from fasthmm._fit.em import Run, Stop, em_step
from fasthmm._fit.exact import require_shown
from fasthmm._fit.monitor import ConvergenceMonitor, ProgressBar
from fasthmm._fit.order import in_order
from fasthmm._fit.search import structure
from fasthmm._fit.search.search import Search
from fasthmm._fit.search.starts import Starts
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._model.transcribed import Transcribed

_ROWS_PER_TOL, _MOST_TOLS = 2000, 1000
_PLAIN_TOL = 1e-2  # Of a fit that starts another.
_TRANSCRIBED_STARTS = 3
_MOST_SEARCHED = 8  # States, up to which a search also ignores the transcripts.


def _unwatched(*_: object) -> None:
    """For a search whose runs an interrupt must not leave in place of a finished fit."""


@dataclass
class Fit:
    """One fit. `best` is always a valid model or None, so that an interrupt loses little."""

    template: Model  # Checked and prepared, with None for what is to be initialised.
    source: Observations
    free: Set[str]
    monitor: ConvergenceMonitor
    n_iter: int
    n_init: int | None
    random_state: Any
    has_spare_state: bool = False  # Whether the data supports fewer states than the result has.

    _bar: ProgressBar = field(init=False, repr=False)
    _get_best: Callable[[], Model] | None = field(default=None, init=False, repr=False)

    @property
    def best(self) -> Model | None:
        return None if self._get_best is None else self._get_best()

    @best.setter
    def best(self, model: Model) -> None:
        self._get_best = lambda: model

    @property
    def has_converged(self) -> bool:
        return not self.n_iter or self.monitor._solved or self.monitor.converged

    def run(self) -> Model:
        if (emission := self.template.emission).n_lags:
            parts = self.source.map(lambda part: emission.count_informative(part.data))
            counts = reduce(np.add, (counts for _, counts in parts))
            emission.require_informative(counts, self.template.n_states)
        with ProgressBar(self.monitor) as self._bar:
            if self.template.unset():
                self._fit_from_scratch()
            elif self._can_count():
                self._count(self.template, self.free)
            else:
                self._finish(self._run(self.template, accelerated=False))
        best = cast(Model, self.best)
        if best.transitions.relies_on_emissions():
            require_shown(best, self.source)
        if self.n_iter:
            chain = best.transitions.concluded(
                lambda: self.source.expect(best).transitions, self.free
            )
            self.best = best._replace(transitions=chain)
        return cast(Model, self.best)

    def _run(self, start: Model, *, accelerated: bool) -> Run:
        return Run.alone(
            start, self.source, self.free, accelerated=accelerated, n_steps=self.n_iter
        )

    def _can_count(self) -> bool:
        return self.n_iter > 0 and self.source.all_labelled and self.template.closed_form

    def _count(self, model: Model, names: Set[str]) -> None:
        if model.emission.covariate_keys():  # Sums about distant coefficients have lost digits.
            model = em_step(model, self.source, names)[1]
        self._settle(*em_step(model, self.source, names))

    def _settle(self, objective: float, model: Model) -> None:
        """End the fit with a model that needs no more steps."""
        self.best = model
        self.monitor.report(objective)
        self.monitor._solved = True
        self._bar.advance(objective)

    def _fit_from_plain_model(self) -> None:
        template, quiet = self.template, ConvergenceMonitor(_PLAIN_TOL, self.n_iter, False)
        plain, free = semi_markov.plain_model(template, self.free)
        fitted = replace(self, template=plain, free=free, monitor=quiet).run()
        self.best = start = semi_markov.best_start(
            template, fitted, self.source, self.free, self.n_iter
        )
        self._finish(run := self._run(start, accelerated=True))
        if template.emission.values().keys().isdisjoint(template.unset()):
            return
        rng = checks.read_random_state(self.random_state)
        may_search = self.n_iter and self.n_init != 1
        if may_search and (blank := semi_markov.to_search(template, run.model)):
            search = Search(
                blank, self.source, self.free, self.n_iter, self.n_init, rng, _unwatched
            )
            if search.doubts(run):
                run = search.best_of(run, [search.best_run().model])
                run = search.best_of(run, semi_markov.rescaled(blank, run.model))
                self._finish_winner(run, False)
        if not self.source.tells_states_apart:
            self.best = in_order(cast(Model, self.best), template)

    def _fit_to_transcripts(self, source: Transcribed) -> None:
        """Transcripts name the states and cannot be cut, so a few starts replace the race."""
        rng = checks.read_random_state(self.random_state)
        starts, leader = Starts(self.template, source, rng), None
        self.best = starts.neutral
        for start in self._transcribed_starts(source, starts):
            run = self._run(start, accelerated=True)
            run.advance(self.n_iter, Stop(least_progress=_PLAIN_TOL * source.mean_weight))
            self._bar.advance(run.objective, run.n_steps)
            if leader is None or run.objective > leader.objective:
                leader, self.best = run, run.model
        self._finish_winner(cast(Run, leader), False)

    def _transcribed_starts(self, source: Transcribed, starts: Starts) -> Iterator[Model]:
        rng, emission = starts.rng, starts.neutral.emission
        for turn in range(self.n_init or (_TRANSCRIBED_STARTS if self.n_iter else 1)):
            if turn == 1:  # A flat start, in which all states are alike.
                yield starts.from_guess(rng.integers(starts.n_states, size=source.n_rows))
            else:
                yield starts.from_guess(source.segmented(rng if turn else None))
        # Components and lags can explain misaligned rows away, and then EM never moves them.
        is_flexible = emission.n_lags or emission.unimodal() is not emission
        may_search = self.n_iter and self.n_init != 1 and starts.n_states <= _MOST_SEARCHED
        if is_flexible and may_search and starts.sets_emission:
            plain = source.with_data(source.data)  # Without the transcripts.
            search = Search(self.template, plain, self.free, self.n_iter, None, rng, _unwatched)
            yield from structure.to_transcripts(starts, search.best_run().model)

    def _fit_from_scratch(self) -> None:
        if isinstance(self.source, Transcribed):
            self._fit_to_transcripts(self.source)
            return
        if self.template.transitions.has_durations:
            self._fit_from_plain_model()
            return
        rng = checks.read_random_state(self.random_state)
        search = Search(
            self.template, self.source, self.free, self.n_iter, self.n_init, rng, self._watch
        )
        starts = search.starts
        self.best = starts.neutral
        if self._can_count():
            self._count(starts.neutral, self.free | starts.unset)
            return
        if self._search_may_matter(starts):
            try:
                self._finish_search(search)
            except ImpossibleSequence:
                self.source.expect(starts.neutral)  # Says where in the user's own sequences.
                raise
        else:
            start = next(iter(starts))
            self._finish(self._run(start, accelerated=starts.sets_emission))
        if starts.sets_emission and not self.source.tells_states_apart:
            self.best = in_order(cast(Model, self.best), self.template)

    def _search_may_matter(self, starts: Starts) -> bool:
        if self.n_iter == 0 or self.n_init == 1:
            return False
        if not starts.sets_emission:
            return self.template.transitions.lacks_matrix() and starts.n_states > 1
        states_are_known = starts.n_states == 1 or self.source.all_labelled
        return not (states_are_known and self.template.emission.closed_form)

    def _watch(self, run: Run, n_steps: int, best: Callable[[], Model] | None) -> None:
        self._get_best = best or self._get_best
        self._bar.advance(run.objective * self.source.n_rows / run.source.n_rows, n_steps)

    def _finish_search(self, search: Search) -> None:
        is_large = search.starts.sample is not self.source
        run = search.best_run()
        winner = run.model
        run = self._finish_winner(run, is_large)
        if rivals := search.without_ties(run.model):
            run = self._finish_winner(search.best_of(run, rivals), is_large)
            rivals.append(winner)  # Its last steps may have been a slide onto ties.
        best = run.model
        for rival in rivals:
            best = rival if search.ties.overrules(rival, best, always_untied=True) else best
        if (unfloored := search.unfloored(best)) is not None:
            self._finish_winner(unfloored, is_large)
        elif best is not run.model:
            self.monitor._reset()  # No maximum of the likelihood has the right states.
            self._settle(best.objective(self.source.expect(best)), best)
        if best is run.model and self.monitor.converged:
            self.has_spare_state = search.has_spare_state(run)

    def _finish_winner(self, run: Run, is_large: bool) -> Run:
        self.monitor._reset()
        if not self.monitor._is_plain():  # Its rule may stop a run sooner.
            run, is_large = self._run(run.start, accelerated=True), False
        self._finish(run, is_large)
        return run

    def _finish(self, run: Run, is_large: bool = False) -> None:
        """Take a run on all the data to its end, in the monitor's sight."""
        monitor = self.monitor
        self._get_best = lambda: run.model

        def report(run: Run, n_steps: int) -> None:
            monitor._report_all(run.latest(n_steps))
            self._bar.advance(run.objective, n_steps)

        monitor._report_all(run.history)
        if not monitor._is_plain():  # The user's own code decides, after each step.
            while run.n_steps < self.n_iter and not (run.n_steps and monitor.converged):
                run.advance(run.n_steps + 1)
                monitor.report(run.objective)
                self._bar.advance(run.objective)
            return
        # A gain far below one moves no estimate by a visible part of its standard error.
        negligible = monitor.tol * min(self.source.n_rows / _ROWS_PER_TOL, _MOST_TOLS)
        stop = Stop(float(monitor.tol), 3, 3 * negligible if is_large else -math.inf)
        monitor._solved = run.advance(self.n_iter, stop, report) and is_large
