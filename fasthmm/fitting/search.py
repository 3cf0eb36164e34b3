"""A race between starts on a bounded sample, and then between changes to its winner."""

import itertools
from collections.abc import Callable, Iterable, Set

import numpy as np

from fasthmm import engine
from fasthmm.fitting.em import Run
from fasthmm.fitting.moves import Moves
from fasthmm.fitting.partitions import KINDS
from fasthmm.fitting.starts import Starts
from fasthmm.model import Model
from fasthmm.observations import Observations

_HEAT_STEPS = 3  # That every candidate gets.
_MOST_STEPS = 100
_SETTLED = 0.01  # A gain over two steps below which a candidate has arrived.
_HORIZON = 10  # A candidate is dropped if this many times its latest gain would not catch up.
_SAME = 0.1  # Optima that are closer than this count as one.
_MOST_ROUNDS, _ENOUGH_AGREEING = 3, 4
_MOST_MOVED_STATES = 100
_BUDGET = 4e9  # In the engine's rough nanoseconds. No candidate is begun once it is spent.
_PASS_OVERHEAD = 1e5
_RESTING_ROWS = 8  # The mean stay from which a collapsed state is a real, constant stretch.


class Race:
    """Runs on one sample. A run without a collapsed state beats any run with one."""

    def __init__(
        self, sample: Observations, free: Set[str], n_iter: int, watch: Callable[[Run, bool], None]
    ) -> None:
        """`watch` is told of every step, and whether its run leads."""
        self.sample, self.free, self.watch = sample, free, watch
        self.n_steps, self.n_passes = min(n_iter, _MOST_STEPS), 0
        self.finished: list[tuple[bool, Run]] = []  # With whether each is sound; the best first.

    @property
    def leader(self) -> Run:
        return self.finished[0][1]

    @property
    def bar(self) -> float:
        """The objective that a sound run has to beat."""
        return self.leader.objective if self.finished and self.finished[0][0] else -np.inf

    def enter(self, models: Iterable[Model]) -> None:
        runs = [Run(model, self.sample, self.free, accelerated=True) for model in models]
        for run in runs:
            run.advance(min(_HEAT_STEPS, self.n_steps), self._is_over)
        for run in sorted(runs, key=lambda run: -run.objective):
            if not self._is_over(run):
                run.advance(self.n_steps, self._is_over)
            self.n_passes += run.n_passes
            self.finished.append((self._is_sound(run.model), run))
            self.finished.sort(key=lambda entry: (not entry[0], -entry[1].objective))
            self.watch(self.leader, True)

    def count_agreeing(self) -> int:
        return sum(sound and run.objective > self.bar - _SAME for sound, run in self.finished)

    def finalists(self, margin: float, most: int) -> list[Model]:
        """The leader, and the distinct optima within `margin` of it."""
        chosen = [self.leader]
        for sound, run in self.finished[1:]:
            if sound and self.bar - margin < run.objective < chosen[-1].objective - _SAME:
                chosen.append(run)
        return [run.model for run in chosen[:most]]

    def _is_over(self, run: Run) -> bool:
        self.watch(run, not self.finished and len(run.history) == 1)
        if len(run.history) < _HEAT_STEPS:
            return False
        gain = abs(run.objective - run.history[-3])
        return not (gain >= _SETTLED and run.objective + _HORIZON * gain >= self.bar)

    def _is_sound(self, model: Model) -> bool:
        collapsed = model.emission.collapsed()
        if collapsed is None or not collapsed.any():
            return True
        path = np.zeros(self.sample.n_rows, np.int64)
        engine.smooth(self.sample.problem(model), path=path)
        rows = np.bincount(path, minlength=model.n_states)
        visits = np.bincount(path[np.diff(path, prepend=-1) != 0], minlength=model.n_states)
        return bool((rows >= _RESTING_ROWS * np.maximum(visits, 1))[collapsed].all())


def search(race: Race, starts: Starts, n_init: int | None) -> None:
    """Run `n_init` starts, or as many as seem needed, and then try to improve on the best."""
    most_passes = _BUDGET / _pass_cost(starts.neutral, race.sample)
    fresh, n_states = iter(starts), starts.n_states
    # The heats of a round may take a tenth of the budget.
    n_abreast = int(np.clip(most_passes / (10 * _HEAT_STEPS), 1, len(KINDS)))
    if n_init is not None:
        for n_begun in range(0, n_init, n_abreast):
            race.enter(itertools.islice(fresh, min(n_abreast, n_init - n_begun)))
    elif not starts.sets_emission:
        race.enter(itertools.islice(fresh, min(n_abreast, 3)))
    else:
        for _ in range(_MOST_ROUNDS):
            race.enter(itertools.islice(fresh, n_abreast))
            if race.count_agreeing() >= _ENOUGH_AGREEING or race.n_passes > most_passes / 4:
                break
    if starts.sets_emission and 1 < n_states <= _MOST_MOVED_STATES:
        _improve(race, starts, race.n_passes + most_passes)


def _improve(race: Race, starts: Starts, most_passes: float) -> None:
    patience = 2 + starts.n_states // 2
    while race.n_passes < most_passes:
        bar = race.bar
        for model in itertools.islice(Moves(race.leader.model, starts), patience):
            race.enter([model])
            if race.bar > bar + _SAME or race.n_passes >= most_passes:
                break
        else:
            return


def _pass_cost(model: Model, sample: Observations) -> float:
    problem = sample.problem(model)
    chain, frames = problem.chain, problem.frames
    row = 0.25 * chain.n_edges + 2 * model.n_states + frames.cost
    return _PASS_OVERHEAD + sample.n_rows * row + 20 * (chain.n_edges + frames.n_statistics)
