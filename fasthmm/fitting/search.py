"""A race between starts on a bounded sample, and then between changes to its winner."""

import itertools
from collections.abc import Callable, Iterable, Set

import numpy as np

from fasthmm.fitting.collapse import Soundness
from fasthmm.fitting.em import Run
from fasthmm.fitting.moves import Moves, twinned
from fasthmm.fitting.partitions import KINDS
from fasthmm.fitting.starts import Starts
from fasthmm.model import Model
from fasthmm.observations import Observations

_HEAT_STEPS = 3  # That every candidate gets.
_MOST_STEPS = 100
_SETTLED = 0.01  # A gain over two steps below which a candidate has arrived.
_STILL = 1e-4
_HORIZON = 10  # A candidate is dropped if this many times its latest gain would not catch up.
_SAME = 0.1  # Optima that are closer than this count as one.
_MOST_STARTS, _ENOUGH_AGREEING, _SHORT_ROWS = 12, 4, 2000
_MOST_KEPT, _MOST_REPAIRS = 16, 4
_COLLAPSED_TRY = 0.2  # A run that collapses says little about the optima that count.
_TELLING_STRAIN = 2.0  # About two standard deviations more than chance gives.
_MOST_MOVED_STATES = 100
_BUDGET = 4e9  # In the engine's rough nanoseconds. No candidate is begun once it is spent.
_PASS_OVERHEAD = 1e5
_SPARSE_SLOWDOWN = 8  # Such chains forget slowly and underflow, so the engine takes dearer routes.


class Race:
    """Runs on one sample. A run without a collapsed state beats any run with one."""

    def __init__(
        self, sample: Observations, free: Set[str], n_iter: int, watch: Callable[[Run, bool], None]
    ) -> None:
        """`watch` is told of every step, and whether it has reached a new height."""
        self.sample, self.free, self.watch = sample, free, watch
        self.n_iter, self.n_steps = n_iter, min(n_iter, _MOST_STEPS)
        self.n_passes, self._top = 0, -np.inf
        self.collapsed: Model | None = None  # The latest model that had a spurious state.
        self.finished: list[tuple[bool, Run]] = []  # With whether each is sound; the best first.
        # Weights scale the log-likelihood, but not how much the sample can tell.
        self._unit = 1.0 if sample.weights is None else float(sample.weights.mean())
        self.resolution = _SAME * self._unit
        self.is_sound = Soundness(sample)

    @property
    def leader(self) -> Run:
        return self.finished[0][1]

    @property
    def bar(self) -> float:
        """The objective that a sound run has to beat."""
        return self.leader.objective if self.finished and self.finished[0][0] else -np.inf

    def enter(self, models: Iterable[Model]) -> float:
        """Run them, and say how many tries that counts as."""
        runs = [Run(model, self.sample, self.free, accelerated=True) for model in models]
        n_tries = 0.0
        for run in runs:
            run.advance(min(_HEAT_STEPS, self.n_steps), self._after_step)
        for run in sorted(runs, key=lambda run: -run.objective):
            if not self._is_over(run):
                run.advance(self.n_steps, self._after_step)
            sound = self._is_sound_for_good(run)
            self.n_passes += run.n_passes
            self.collapsed = self.collapsed if sound else run.model
            self.finished.append((sound, run))
            n_tries += 1 if sound else _COLLAPSED_TRY
            self.finished.sort(key=lambda entry: (not entry[0], -entry[1].objective))
            del self.finished[_MOST_KEPT:]
        return n_tries

    def count_agreeing(self) -> int:
        least = self.bar - self.resolution
        return sum(sound and run.objective > least for sound, run in self.finished)

    def distinct(self, margin: float = np.inf) -> list[Run]:
        """The leader, and the other sound optima within `margin` of it."""
        chosen, least = [self.leader], self.bar - margin * self._unit
        for sound, run in self.finished[1:]:
            if sound and least < run.objective < chosen[-1].objective - self.resolution:
                chosen.append(run)
        return chosen

    def _is_sound_for_good(self, run: Run) -> bool:
        """Among ties, a run may only be pausing on its way to a collapse, so a leader runs on."""
        if not self.is_sound(run.model):
            return False
        if run.objective <= self.bar or not self.is_sound.is_at_risk(run.model):
            return True

        def is_still(run: Run) -> bool:
            self._after_step(run)
            return not abs(run.objective - run.history[-3]) > _STILL * self._unit

        run.advance(min(self.n_iter, 3 * _MOST_STEPS), is_still)
        return self.is_sound(run.model)

    def _after_step(self, run: Run) -> bool:
        self.watch(run, run.objective > self._top)
        self._top = max(self._top, run.objective)
        return self._is_over(run)

    def _is_over(self, run: Run) -> bool:
        if len(run.history) < _HEAT_STEPS:
            return False
        gain, deficit = abs(run.objective - run.history[-3]), self.bar - run.objective
        has_joined_leader = 0 <= deficit < self.resolution / 2 and gain < 3 * self.resolution
        has_hope = gain >= _SETTLED * self._unit and _HORIZON * gain >= deficit
        return has_joined_leader or not has_hope


def search(race: Race, starts: Starts, n_init: int | None) -> None:
    """Run `n_init` starts, or as many as seem needed, and then try to improve on the best."""
    most_passes, fresh = _BUDGET / _pass_cost(starts.neutral, race.sample), iter(starts)
    # The later kinds of start look for long stretches, and for states with several modes.
    is_simple = race.sample.n_rows < _SHORT_ROWS and starts.template.emission.closed_form
    n_abreast = _ENOUGH_AGREEING if is_simple else len(KINDS)
    n_abreast = int(np.clip(most_passes / (10 * _HEAT_STEPS), 1, n_abreast))
    if n_init is not None:
        for n_begun in range(0, n_init, n_abreast):
            race.enter(itertools.islice(fresh, min(n_abreast, n_init - n_begun)))
    else:
        tries_left: float = _MOST_STARTS if starts.sets_emission else 1
        while tries_left > 0 and race.n_passes <= most_passes / 4:
            tries_left -= race.enter(itertools.islice(fresh, n_abreast))
            # Where others collapse, the runs that agree may just be those that never left a saddle.
            if race.count_agreeing() >= _ENOUGH_AGREEING and race.collapsed is None:
                break
    may_move = starts.sets_emission and not race.sample.all_labelled
    if may_move and 1 < starts.n_states <= _MOST_MOVED_STATES:
        _do_without_collapsed_states(race, starts)
        _improve(race, starts, race.n_passes + most_passes)


def _do_without_collapsed_states(race: Race, starts: Starts) -> None:
    """Where every spare state falls onto ties, the best sound model may have none to spare."""
    for _ in range(_MOST_REPAIRS):
        model, race.collapsed = race.collapsed, None
        if model is None:
            return
        race.enter([twinned(model, race.is_sound.spurious(model), starts)])


def _improve(race: Race, starts: Starts, most_passes: float) -> None:
    """Try moves until so many in a row have failed that more are unlikely to help."""
    while race.n_passes < most_passes:
        bar, moves = race.bar, Moves(race.leader.model, starts)
        patience: float = 2 + starts.n_states // 2
        if max(moves.strains) > _TELLING_STRAIN:
            patience += starts.n_states // 2
        elif race.count_agreeing() == len(race.finished) >= _ENOUGH_AGREEING:
            patience = starts.n_states - 2
        untried = iter(moves)
        while race.bar <= bar + race.resolution:
            if patience <= 0 or race.n_passes >= most_passes:
                return
            patience -= race.enter([next(untried)])


def _pass_cost(model: Model, sample: Observations) -> float:
    problem = sample.problem(model)
    chain, frames = problem.chain, problem.frames
    row = 0.25 * chain.n_edges + 2 * model.n_states + frames.cost
    if 4 * chain.n_edges < model.n_states**2:
        row *= _SPARSE_SLOWDOWN
    return _PASS_OVERHEAD + sample.n_rows * row + 20 * (chain.n_edges + frames.n_statistics)
