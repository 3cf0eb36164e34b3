"""The search for the best model: starts and moves on a sample, and a check on all the data."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fasthmm._fit.em import EM, Run, Stop, em_step
from fasthmm._fit.order import is_symmetric
from fasthmm._fit.search import structure
from fasthmm._fit.search.assigned import assigned_statistics, likeliest_states, posteriors
from fasthmm._fit.search.misfit import STRETCH_ROWS, Residuals, worst_of, worst_stretches
from fasthmm._fit.search.moves import Moves
from fasthmm._fit.search.partitions import KINDS
from fasthmm._fit.search.race import FIRST_STEPS, HORIZON, Race
from fasthmm._fit.search.starts import LARGEST_TABLE, OPEN_FORM_STEPS, Starts, hedged
from fasthmm._fit.search.ties import Ties
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array

_SAMPLE_ROWS, _ROWS_PER_STATE, _MOST_SAMPLE_ROWS = 8192, 800, 32768
_SAMPLE_VALUES, _LEAST_ROWS = 2**20, 50  # The most in any sample, unless a state gets too few rows.
_GROWTH = 8  # From one sample to the next.
_MOST_FINALISTS, _MOST_RIVALS, _MOST_CHECKS = 3, 2, 8
_SAMPLING_NOISE = 10.0  # A lead in log-likelihood that more data may yet overturn.
_CHANCE_GAIN = 3.0  # In log-likelihood, that a move may owe to fitting noise.
_FIRST_STARTS, _MOST_STARTS, _ENOUGH_AGREEING = 3, 27, 6
_MOST_MOVED_STATES, _MOVES_ABREAST = 100, 4
_MOST_MERGES, _MOST_MERGED_STEPS = 3, 20
_SAME_STATE = 0.1  # The share of its rows that a state may lose, and count as the same.
_BUDGET = 4e9  # In the engine's rough nanoseconds. No candidate is begun once it is spent.
_PASS_OVERHEAD = 1e5
_SPARSE_SLOWDOWN = 8  # Such chains forget slowly and underflow, so the engine takes dearer routes.


@dataclass
class Search:
    """`watch` is told of a run's steps and, if it is the best yet, how to get its model."""

    template: Model
    source: Observations
    free: Set[str]
    n_iter: int
    n_init: int | None
    rng: np.random.Generator
    watch: Callable[[Run, int, Callable[[], Model] | None], None]

    starts: Starts = field(init=False)
    ties: Ties = field(init=False)  # Of the latest sample.

    def __post_init__(self) -> None:
        n_states = self.template.n_states
        self._most_rows = max(_SAMPLE_VALUES // self.source.data.n_columns, _LEAST_ROWS * n_states)
        n_rows = max(_ROWS_PER_STATE * n_states, _SAMPLE_ROWS)
        self._n_rows = min(n_rows, _MOST_SAMPLE_ROWS, self._most_rows)
        self.starts = Starts(self.template, self._sample(self._n_rows), self.rng)
        self.ties = Ties(self.starts.sample, self.starts.neutral, self.free)
        self._may_move = self.starts.sets_emission and not self.source.all_labelled
        self._may_move &= 1 < n_states <= _MOST_MOVED_STATES
        self._moves: tuple[Run, Moves] | None = None
        self._unfloored, self._was_easy = self.template.emission, False

    def best_run(self) -> Run:
        """The winner's run on all the data, which may not have converged yet."""
        if self._may_move and self.ties.floors.any():
            emission = self.template.emission.floored(self.ties.floors, self.starts.sample.data)
            self.template = self.template._replace(emission=emission)
            self.starts = Starts(self.template, self.starts.sample, self.rng)
        race = self._race(self.starts.sample)
        fresh = iter(self.starts)
        self._was_easy = self._is_easy(race, fresh)
        if not self._was_easy:
            self._try_starts(race, fresh)
        if self._try_numberings(race) or not self._was_easy:
            self._try_moves(race, self.starts)
        if race.source is self.source:
            return race.leader
        while race.source is not self.source and race.source.n_rows < self._most_rows / 2:
            is_unsure, finalists = self._is_weak(race), self._finalists(race)
            race = self._race(self._sample(min(_GROWTH * race.source.n_rows, self._most_rows)))
            race.enter(finalists)
            if is_unsure and race.source.n_rows * self.template.n_states <= LARGEST_TABLE:
                self._try_moves(race, Starts(self.template, race.source, self.rng))
        finalists = self._finalists(race)
        if race.source is not self.source:
            race = Race(self.source, self.ties, self.n_iter, self._watch)
            race.enter(finalists[:1])
        if self._may_move:
            self._check_on_all_rows(race)
        return race.leader

    def _check_on_all_rows(self, race: Race) -> None:
        """Find rivals in two ways by turns, until neither has changed the leader's states."""
        n_failed = 0
        for find_rivals in (self._rare_states_split, self._misfits_explained) * _MOST_CHECKS:
            before = race.leader
            rivals = find_rivals(Residuals(before.model, self.starts.sample))
            race.ties = self.ties
            has_changed = race.enter(rivals[:_MOST_RIVALS]) and (
                abs(race.leader.objective - before.objective) > _SAMPLING_NOISE * race.unit
                or not _have_same_states(before.model, race.leader.model, self.ties.sample)
            )
            if (n_failed := 0 if has_changed else n_failed + 1) == 2:
                return

    def _sample(self, n_rows: int, including: tuple[Array, Array] | None = None) -> Observations:
        """All the data, if a sample would save little."""
        is_small = self.source.n_rows <= 2 * n_rows and including is None
        return self.source.sample(2 * n_rows if is_small else n_rows, self.rng, including)

    def _race(self, sample: Observations) -> Race:
        self.ties = self.ties.of(sample)
        return Race(sample, self.ties, self.n_iter, self._watch)

    def _watch(self, run: Run, n_steps: int, is_highest: bool) -> None:
        self.watch(run, n_steps, partial(self._carried, run) if is_highest else None)

    def _watch_aside(self, run: Run, n_steps: int, _: object) -> None:
        """For runs that an interrupt must not leave as the result."""
        self.watch(run, n_steps, None)

    def _carried(self, run: Run) -> Model:
        if run.source is self.source:
            return run.model
        return hedged(run.model, self.starts.neutral, self.free, run.source.n_rows)

    def _finalists(self, race: Race) -> list[Model]:
        return list(map(self._carried, race.runners_up(_SAMPLING_NOISE)[:_MOST_FINALISTS]))

    def _most_passes(self, race: Race) -> float:
        problem = race.source.problem(self.starts.neutral)
        chain, likelihoods, n_states = problem.chain, problem.likelihoods, self.template.n_states
        row = 0.25 * chain.n_edges + 2 * n_states + likelihoods.cost
        if 4 * chain.n_edges < n_states**2:
            row *= _SPARSE_SLOWDOWN
        m_step = 20 * (chain.n_edges + likelihoods.n_statistics)
        return _BUDGET / (_PASS_OVERHEAD + race.source.n_rows * row + m_step)

    def _moves_from(self, run: Run, starts: Starts) -> Moves:
        """The latest are kept, since a run that goes on stays near the same optimum."""
        if self._moves is None or self._moves[0] is not run or self._moves[1].starts is not starts:
            self._moves = run, Moves(run.model, starts)
        return self._moves[1]

    def _is_easy(self, race: Race, fresh: Iterator[Model]) -> bool:
        """Whether a few starts all find the same distinct states, and those leave no misfit."""
        is_cheap = self._most_passes(race) > 10 * FIRST_STEPS * len(KINDS)
        if self.n_init or not (self._may_move and is_cheap):
            return False
        race.enter(itertools.islice(fresh, _FIRST_STARTS))
        if race.count_agreeing() < _FIRST_STARTS or not self.template.emission.closed_form:
            return False
        return not (race.audit.is_suspect or self.doubts(race.leader))

    def doubts(self, run: Run) -> bool:
        """Whether its model has states that overlap, or visibly fails to explain something."""
        moves = self._moves_from(run, self.starts)
        return not moves.has_distinct_states or moves.sees_misfit

    def _try_starts(self, race: Race, fresh: Iterator[Model]) -> None:
        """Run `n_init` starts, or one of each kind and more until enough of them agree."""
        most_passes, n_begun = self._most_passes(race), len(race.objectives)
        n_abreast = min(max(int(most_passes / (10 * FIRST_STEPS)), 1), len(KINDS))
        n_starts = self.n_init or (_MOST_STARTS if self.starts.sets_emission else n_abreast)
        while n_begun < n_starts:
            count = min(n_abreast - n_begun % n_abreast, n_starts - n_begun)
            race.enter(itertools.islice(fresh, count))
            n_begun += count
            is_enough = race.count_agreeing() >= _ENOUGH_AGREEING or race.n_passes > most_passes / 4
            if is_enough and self.n_init is None:
                return

    def _try_numberings(self, race: Race) -> bool:
        """Whether the starts had put the states of a structured chain in the wrong places."""
        if not (self._may_move and (loose := structure.without_structure(self.starts, self.free))):
            return False
        template, free = loose
        settings = self.n_iter, self.n_init, self.rng, self._watch_aside
        found = Search(template, race.source, free, *settings).best_run().model
        return race.enter(
            structure.renumbered(self.starts, self.free, posteriors(found, race.source))
        )

    def _try_moves(self, race: Race, starts: Starts) -> None:
        """Until so many in a row have failed that more are unlikely to help."""
        most_passes = race.n_passes + self._most_passes(race)
        # A spare state can always gain a little. That is cheap to follow only on the first sample.
        least_gain = 0.0 if race.source is self.starts.sample else _CHANCE_GAIN * race.unit

        def has_gained(models: Iterable[Model]) -> bool:
            before = race.leader.objective
            return race.enter(models) and abs(race.leader.objective - before) > least_gain

        while self._may_move and race.n_passes < most_passes:
            moves = self._moves_from(race.leader, starts)
            fresh, n_failed = iter(moves), 0
            while n_failed < self._patience(race, moves):
                batch = list(itertools.islice(fresh, min(race.n_abreast, _MOVES_ABREAST)))
                if has_gained(batch) or race.n_passes >= most_passes:
                    break
                n_failed += len(batch)
            else:
                if not has_gained(moves.last_tries()):
                    return

    def _patience(self, race: Race, moves: Moves) -> int:
        """An optimum that few runs have found is one of many, and so less likely to be the best."""
        n_states = self.template.n_states
        if race.count_agreeing() >= _ENOUGH_AGREEING:
            return 4 * n_states + 8 if moves.sees_misfit else n_states + 1
        # Other samples begin with one run, so that few can agree.
        return (4 * n_states + 8) * (3 if race.source is self.starts.sample else 1)

    def _enriched(self, residuals: Residuals, n_rows: int, with_misfits: bool) -> Observations:
        """A sample of `n_rows`, visits to rare states, and perhaps the worst stretches."""
        # Visits may be brief, and it takes hundreds of rows to show that a state hides two.
        count = self._n_rows // ((6 if with_misfits else 3) * STRETCH_ROWS) + 1
        parts = self.source.map(partial(worst_stretches, residuals, count, with_misfits))
        placed = (p._replace(starts=p.starts + first, stops=p.stops + first) for first, p in parts)
        return self._sample(n_rows, worst_of(placed, count)[:2])

    def _rare_states_split(self, residuals: Residuals) -> list[Model]:
        """The best ways to give half of a rare state to a state that a merge frees.

        Other moves would put the freed state to work on the way that the sample was chosen.
        """
        if not len(residuals.rare_states):
            return []
        race = self._race(self._enriched(residuals, self._n_rows, with_misfits=False))
        moves = Moves(residuals.model, Starts(self.template, race.source, self.rng))
        race.enter(moves.splits_of(residuals.rare_states))
        return list(map(self._carried, race.runners_up(np.inf))) if race.finished else []

    def _misfits_explained(self, residuals: Residuals) -> list[Model]:
        """Models that beat that of `residuals` on a sample that holds what it explains badly."""
        model = residuals.model
        race = self._race(self._enriched(residuals, self._n_rows, with_misfits=True))
        race.enter([model])
        first = race.leader
        self._try_moves(race, Starts(self.template, race.source, self.rng))
        if race.leader is first:  # EM alone may have moved a state to the rows that are new.
            is_same = _have_same_states(model, first.model, race.source)
            return [] if is_same else [self._carried(first)]
        margin = (race.leader.objective - first.objective) / race.unit - _SAMPLING_NOISE
        return list(map(self._carried, race.runners_up(margin)))

    def _can_merge(self, run: Run, objective: float, em: EM, price: float) -> bool:
        """Whether one state less costs the model under `price` nats for each parameter saved.

        `objective` is that of the model of `run` on the data of `em`.
        """
        if not (self._may_move and is_symmetric(self.template)) or self.source.tells_states_apart:
            return False  # Known states would part the two copies again.
        moves, model, source = self._moves_from(run, self.starts), run.model, em.source
        smaller = model.take_states(np.arange(model.n_states - 1))
        n_own, n_left = (sum(each.count_free(self.free).values()) for each in (model, smaller))
        allowed = price * max(n_own - n_left, 1) * source.mean_weight
        stop = Stop(
            span=1, least_progress=allowed / 100, rival=objective - allowed, horizon=HORIZON
        )
        for pair in moves.merges[:_MOST_MERGES]:
            merged = Run(moves.merged(*pair), em, accelerated=False)
            merged.advance(_MOST_MERGED_STEPS, stop)
            if not allowed <= objective - merged.objective <= HORIZON * allowed:
                return objective - merged.objective < allowed  # Or the likest pair is far apart.
        return False

    def _is_weak(self, race: Race) -> bool:
        """Whether the sample is too small to tell what one of the leader's states is for."""
        return self._can_merge(race.leader, race.leader.objective, race.leader.em, price=3)

    def without_ties(self, model: Model) -> list[Model]:
        """Models with the states of a fit to untied data, if ties may have decided the search."""
        if not (self._may_move and (self.ties.have_mattered or self.ties.hold(model))):
            return []
        if self.starts.sample is not self.source:
            n_rows = max(min(self._most_rows, LARGEST_TABLE // model.n_states) // 4, self._n_rows)
            self.ties = self.ties.of(
                self._enriched(Residuals(model, self.starts.sample), n_rows, True)
            )
        sample, untied = self.ties.sample, self.ties.untied
        template = untied.joined(self.template)
        search = replace(self, template=template, source=untied.sample, free=untied.free)
        search.watch = self._watch_aside
        fitted = search.best_run().model
        shares, (bare, _) = posteriors(fitted, untied.sample), untied.parted(fitted)
        emission = bare.emission
        for _ in range(1 if emission.closed_form else OPEN_FORM_STEPS):
            sums = assigned_statistics(emission, sample, shares, model.n_states)
            emission = emission.m_step(sums, self.free)
        # Tied values go to the states in which they came, or to those that lie nearest to them.
        bare = hedged(bare, self.starts.neutral, self.free, sample.n_rows)
        rivals = [bare._replace(emission=emission), em_step(bare, sample, self.free)[1]]
        if sample is self.source:
            return rivals
        return [hedged(each, self.starts.neutral, self.free, sample.n_rows) for each in rivals]

    def best_of(self, run: Run, models: list[Model]) -> Run:
        """`run`, unless EM from one of `models` beats it."""
        race = Race(self.source, self.ties, self.n_iter, self._watch)
        race.admit(run)
        race.enter(models)
        return race.leader

    def unfloored(self, model: Model) -> Run | None:
        """EM from `model` without the floors of rounded columns, if that keeps its states."""
        data = self.starts.sample.data

        def is_on_floor(model: Model) -> bool:
            return any(
                family.continuous(data.select_columns(columns)) is not None
                and family.unimodal().collapsed().any()
                for family, columns, _ in model.emission.column_groups(data)
            )

        if self.template.emission is self._unfloored or not is_on_floor(model):
            return None
        race = Race(self.source, self.ties, self.n_iter, self._watch_aside)
        race.enter([model._replace(emission=self._unfloored.with_values(model.emission.values()))])
        freed = race.leader.model
        if not freed.emission.closed_form and is_on_floor(freed):
            return None  # A mixture or heavy tails can hide a collapse within a state.
        return race.leader if _have_same_states(model, freed, self.ties.sample) else None

    def has_spare_state(self, run: Run) -> bool:
        """Whether a model with one state less is better by Akaike's criterion."""
        if self._was_easy:  # Starts of different kinds do not agree on what a spare state does.
            return False
        sample = self.starts.sample
        if sample is not self.source:
            objective = run.model.objective(sample.expect(run.model))
            if not self._can_merge(run, objective, EM(run.model, sample, self.free), price=1):
                return False
        return self._can_merge(run, run.objective, run.em, price=1)


def _have_same_states(model: Model, other: Model, sample: Observations) -> bool:
    """Whether each state of either model has nearly all of its rows in common with the other's."""
    paths = [likeliest_states(each, sample) for each in (model, other)]
    differs = paths[0] != paths[1]
    return all((np.bincount(p, differs) <= _SAME_STATE * np.bincount(p)).all() for p in paths)
