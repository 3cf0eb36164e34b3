"""A fit under `fixed` and `tied`: a search with the quick M-step, finished with the exact one."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np

from fasthmm._data import checks
from fasthmm._engine import ImpossibleSequence
from fasthmm._fit.constraints import Constraints
from fasthmm._fit.em import EM, Run, em_step
from fasthmm._fit.fit import Fit
from fasthmm._fit.monitor import ConvergenceMonitor
from fasthmm._fit.order import best_orders, is_symmetric, order_by_mean, swapped
from fasthmm._fit.search.race import FIRST_STEPS, Race
from fasthmm._fit.search.starts import Starts, hedged
from fasthmm._fit.search.ties import Ties
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array

_EXAMPLE_ROWS, _SAMPLE_ROWS, _LARGE = 256, 8192, 2**15
_RESTARTS, _MOST_NAMINGS, _MOST_RACED = 8, 500, 4
_CLOSE = 1.0  # A gain from exact steps that shows that the quick ones may have misled the search.


@dataclass
class ConstrainedFit(Fit):
    plain: Fit = field(init=False, repr=False)  # The same fit without constraints.
    _constraints: Constraints = field(init=False, repr=False)

    @classmethod
    def of(cls, plain: Fit, observed: Observations, fixed: Any, tied: Any) -> Self:
        """`observed` is data in this process, which shows the shapes of the unset parameters."""
        example = template = plain.template
        if template.unset():
            rng = np.random.default_rng(0)
            example = Starts(template, observed.sample(_EXAMPLE_ROWS, rng), rng).neutral
        constraints = Constraints.read(example, fixed, tied)
        values = constraints.applied(example).values()
        # What is wholly fixed is a preset that is not free, which the parts' own M-steps serve.
        whole = {name for name, mask in constraints.fixed_entries().items() if mask.all()}
        template = template.with_values({name: values[name] for name in whole})
        template, free = template._replace(constraints=constraints), set(plain.free) - whole
        settings = plain.monitor, plain.n_iter, plain.n_init, plain.random_state
        fit = cls(template, plain.source, free, *settings)
        fit.plain, fit._constraints = plain, constraints
        return fit

    @property
    def best(self) -> Model | None:
        if self._get_best is None or (model := self._get_best()) is None:
            return None
        return self._constraints.on(model, False).constrained()

    @best.setter
    def best(self, model: Model) -> None:
        self._get_best = lambda: model

    def _run(self, start: Model, *, accelerated: bool) -> Run:
        return super()._run(self._constraints.on(start, True), accelerated=True)

    def _fit_from_scratch(self) -> None:
        self.random_state = checks.read_random_state(self.random_state)
        source, is_large = self.source, self.source.n_rows > _LARGE
        is_exact = self._quick_steps_lag()
        found, is_maximum = self._search(is_exact=is_exact)
        if not is_maximum:
            found = found.constrained()
            self._settle(found.objective(source.expect(found)), found)
            return
        self._finish(run := self._run(found, accelerated=True), is_large)
        margin = _CLOSE * source.mean_weight * max(source.n_rows / _LARGE, 1)
        was_misled = run.n_steps and run.objective - run.history[0] > margin
        if was_misled and not (is_exact or source.all_labelled):
            rival = self._run(self._search(is_exact=True)[0], accelerated=True)
            rival.advance(1)
            self._finish_winner(rival if rival.objective > run.objective else run, is_large)
        if self._may_rename():
            self.best = self._in_order(cast(Model, self.best))

    def _quick_steps_lag(self) -> bool:
        """Whether one falls behind an exact step, or far behind the unconstrained start.

        That happens where a slope is constrained and its intercept would have to make up for it.
        """
        constraints, rng = self._constraints, self.random_state
        real = [name for name, rule in constraints.rules.items() if rule.parameter.domain == "real"]
        if not any(len(constraints.shapes[name]) > 2 for name in real if name in self.free):
            return False
        sample = self.source.sample(_SAMPLE_ROWS, rng)
        start = next(iter(Starts(self.plain.template, sample, rng)))
        for _ in range(FIRST_STEPS):
            start = em_step(start, sample, self.plain.free)[1]
        steps = [em_step(constraints.on(start, each), sample, self.free) for each in (False, True)]
        try:
            quick, exact = (sample.expect(model).log_likelihood for _, model in steps)
        except ImpossibleSequence:
            return True
        unit = _CLOSE * sample.mean_weight
        return not (exact - quick < unit and steps[0][0] - quick < 10 * unit)

    def _may_rename(self) -> bool:
        """Whether nothing but the constraints tells the states apart."""
        template = self.plain.template
        is_open = not set(template.unset()).isdisjoint(template.emission.values())
        is_unlabelled = not self.source.tells_states_apart
        return template.n_states > 1 and is_open and is_unlabelled and is_symmetric(template)

    def _aside(self, template: Model, free: Any) -> Fit:
        """A fit that the user's monitor does not see."""
        silent = ConvergenceMonitor(self.monitor.tol, self.n_iter, verbose=False)
        return Fit(template, self.source, free, silent, self.n_iter, self.n_init, self.random_state)

    def _search(self, *, is_exact: bool) -> tuple[Model, bool]:
        """The best model found, and whether it is a maximum and not a stand-in for a collapse."""
        fit = self._aside(self._constraints.on(self.template, is_exact), self.free)
        self._get_best = self._get_best or (lambda: cast(Model, fit.best))
        found, self.has_spare_state = fit.run(), fit.has_spare_state
        if fit.monitor._solved and fit.monitor.iter == 1:
            return found, False
        may_search = self.n_iter and self.n_init != 1 and self._may_rename()
        if may_search and not self._constraints.states_are_alike():
            found = self._best_naming(found, is_exact)
        return found, True

    def _best_naming(self, found: Model, is_exact: bool) -> Model:
        """`found`, unless the states of the unconstrained fit do better under some naming."""
        rng, n_states = self.random_state, found.n_states
        sample = self.source.sample(_SAMPLE_ROWS, rng)
        neutral = Starts(self.plain.template, sample, rng).neutral
        loose = self._aside(self.plain.template, self.plain.free).run()
        loose = hedged(loose, neutral, self.plain.free, sample.n_rows)
        em = EM(self._constraints.on(loose, is_exact), sample, self.free)

        def start(order: Any) -> Model:
            return self._constraints.on(loose.take_states(np.array(order)), is_exact)

        def score(order: Array) -> float:
            run = Run(start(order), em, accelerated=False)
            run.advance(min(FIRST_STEPS, self.n_iter))
            return run.objective

        orders = best_orders(score, n_states, _RESTARTS, _MOST_NAMINGS, rng)
        ties = Ties(sample, self._constraints.on(neutral, is_exact).constrained(), self.free)
        race = Race(self.source, ties, self.n_iter, lambda *_: None)
        race.enter([found])
        race.enter(map(start, orders[:_MOST_RACED]))
        return race.leader.model

    def _in_order(self, model: Model) -> Model:
        """With rising means among the states that the constraints do not tell apart."""
        ranks, order = np.argsort(order_by_mean(model)), (states := tuple(range(model.n_states)))
        for i, j in itertools.combinations(states, 2):
            is_late = ranks[order[i]] > ranks[order[j]]
            if is_late and self._constraints.is_unchanged_by(np.array(swapped(states, i, j))):
                order = swapped(order, i, j)
        return model if order == states else model.take_states(np.array(order))
