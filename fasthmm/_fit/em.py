"""The EM step, and one model's run of them."""

import math
from collections.abc import Callable, Set

import numpy as np

from fasthmm._fit.acceleration import extrapolated
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations

_FIRST_REACH, _REACH_FACTOR = 4.0, 4.0


def em_step(model: Model, source: Observations, free: Set[str]) -> tuple[float, Model]:
    """The objective of `model`, and the model that one Baum-Welch update makes of it."""
    sums = source.expect(model)
    return model.objective(sums), model.m_step(sums, free)


class Run:
    """EM from `start`. `history` has the objective that each step began with.

    An accelerated run tries to leap after every second step, and keeps a leap only if it gains.
    Whatever it records or returns has come from an M-step, and so obeys floors and constraints.
    """

    def __init__(
        self, start: Model, source: Observations, free: Set[str], *, accelerated: bool
    ) -> None:
        self.start = self.model = start
        self.source, self.free, self.accelerated = source, free, accelerated
        self.history: list[float] = []
        self.n_passes = 0
        self._trail = [start]  # Models that follow each other by plain steps.
        self._reach = _FIRST_REACH

    @property
    def objective(self) -> float:
        return self.history[-1] if self.history else -math.inf

    def advance(self, n_steps: int, is_done: Callable[["Run"], bool]) -> None:
        """Step until there have been `n_steps` in all, or `is_done` says so after a step."""
        while len(self.history) < n_steps:
            if len(self._trail) < 3 or not self._leap():
                objective, self.model = self._step(self.model)
                self.history.append(objective)
                if self.accelerated:
                    self._trail.append(self.model)
            if is_done(self):
                return

    def _step(self, model: Model) -> tuple[float, Model]:
        self.n_passes += 1
        return em_step(model, self.source, self.free)

    def _leap(self) -> bool:
        trail, self._trail = self._trail, [self.model]
        leap = extrapolated(trail, self.free, self._reach)
        if leap is None:
            return False
        target, length = leap
        try:
            with np.errstate(all="ignore"):
                landed = self._step(target)[1]
                objective, model = self._step(landed)
        except ValueError:  # The leap has left what the family or the data allow.
            objective = -math.inf
        if not objective >= self.objective:
            self._reach = max(length / _REACH_FACTOR, 2.0)
            return False
        self._reach = max(self._reach, length * _REACH_FACTOR)
        self.history.append(objective)
        self.model, self._trail = model, [landed, model]
        return True
