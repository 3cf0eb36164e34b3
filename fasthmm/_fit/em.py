"""The EM step, and the one loop that repeats it.

The loop is the kernel `_iterate`. On small data it takes each step by replaying a `Recording`, and
so needs neither Python nor the GIL. Where it cannot, it returns, and Python takes that step.
"""

import math
import threading
from collections.abc import Callable, Set
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fasthmm._engine.threads import out_of_turn
from fasthmm._fit.acceleration import extrapolate, free_blocks
from fasthmm._fit.vector import Layout
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.recording import Recording, replay
from fasthmm._typing import Array

_FIRST_LONGEST, _LONGEST_FACTOR = 4.0, 4.0  # Of SQUAREM's step length.
_LEAST_STEPS = 3  # That repay a recording.
_USUAL_STEPS = 8  # After which an accelerated run has settled, or is dropped from a race.
_MOST_RECORDINGS = 6
_MOST_RECORDED_NUMBERS = 2**16  # Of parameters, which a replay copies at each step.
# In rows times states times steps: after how many the loop returns, so that Ctrl-C works, and how
# many repay waking another thread.
_ENTRIES_FOR_A_CALL, _ENTRIES_FOR_A_TURN = 2**21, 2**15
_NO_CALLS = np.empty(0, np.int64)


def em_step(model: Model, source: Observations, free: Set[str]) -> tuple[float, Model]:
    """The objective of `model`, and the model that one Baum-Welch update makes of it."""
    sums = source.expect(model)
    return model.objective(sums), model.m_step(sums, free)


class Stop(NamedTuple):
    """When a run has had enough steps. Its progress is what the last `span` of them gained."""

    tol: float = -math.inf  # The last step changed the objective by less.
    span: int = 2
    least_progress: float = -math.inf
    # `horizon` times its progress would not bring it within `margin` of a `rival` objective.
    rival: float = -math.inf
    horizon: float = 0.0
    margin: float = 0.0
    same: float = 0.0  # It is settling less than this far below the rival, on the same optimum.


_NEVER = Stop()


@inline
def _stops(stop: Stop, history: Array, n_steps: int) -> bool:
    objective = history[n_steps - 1]
    if n_steps > 1 and abs(objective - history[n_steps - 2]) < stop.tol:
        return True
    if n_steps <= stop.span:
        return False
    progress, deficit = abs(objective - history[n_steps - 1 - stop.span]), stop.rival - objective
    return (
        progress < stop.least_progress
        or stop.horizon * progress < deficit - stop.margin
        or (0 <= deficit < stop.same and progress < 6 * stop.same)
    )


# The places in a run's `counts` and `lengths`, the kinds of step, and why the loop has returned.
_N_STEPS, _N_PASSES, _N_ITERATES, _KIND = range(4)
_LENGTH, _LONGEST = range(2)
_PLAIN, _EXTRAPOLATED, _STABILISING = range(3)
_STOPPED, _PAUSED, _NEEDS_STEP = range(3)


@inline
def _copy(source: Array, target: Array) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@kernel
def _iterate(
    calls: Array,
    given: Array,
    result: Array,
    has_result: bool,
    blocks: Array | None,
    iterates: Array,
    counts: Array,
    lengths: Array,
    history: Array,
    n_steps: int,
    stop: Stop,
) -> int:
    """Run EM until `history` has `n_steps` objectives, or `stop` says so.

    After two plain steps, SQUAREM extrapolates, and two steps from there stabilise the result.
    It is kept only if it gains. So all that the run keeps has come from an M-step, and obeys the
    floors and constraints.

    Parameters
    ----------
    calls : A recorded step. It reads the parameters in `given`, and writes to `result` the new
        ones and then the objective of the old.
    has_result : Whether Python has taken the step that the last call asked for.
    blocks : The free parameters as `extrapolate` takes them, or None for plain EM.
    iterates : The latest results of plain steps, `counts[_N_ITERATES]` of them, and scratch rows.
    counts, lengths, history : The rest of the run's state.
    """
    while True:
        if not has_result:
            if counts[_N_STEPS] and _stops(stop, history, counts[_N_STEPS]):
                return _STOPPED
            if counts[_N_STEPS] >= n_steps:
                return _PAUSED
            latest = 1 if counts[_KIND] == _STABILISING else counts[_N_ITERATES] - 1
            _copy(iterates[latest], given)
            if blocks is not None and latest == 2:
                length = extrapolate(blocks, iterates, lengths[_LONGEST], iterates[3:], given)
                _copy(iterates[2], iterates[0])
                counts[_N_ITERATES], lengths[_LENGTH] = 1, length
                if not length:
                    continue
                counts[_KIND] = _EXTRAPOLATED
            if not (len(calls) and replay(calls)):
                return _NEEDS_STEP
        kind, objective, has_result = counts[_KIND], result[len(given)], False
        counts[_N_PASSES], counts[_KIND] = counts[_N_PASSES] + 1, _PLAIN
        if blocks is not None and kind != _PLAIN:
            if kind == _EXTRAPOLATED and objective > -math.inf:
                _copy(result, iterates[1])
                counts[_KIND] = _STABILISING
                continue
            if not objective >= history[counts[_N_STEPS] - 1]:
                shorter = lengths[_LENGTH] / _LONGEST_FACTOR
                lengths[_LONGEST] = shorter if shorter > 2 else 2.0
                continue
            if lengths[_LENGTH] * _LONGEST_FACTOR > lengths[_LONGEST]:
                lengths[_LONGEST] = lengths[_LENGTH] * _LONGEST_FACTOR
            _copy(iterates[1], iterates[0])
        counts[_N_ITERATES] += blocks is not None
        _copy(result, iterates[counts[_N_ITERATES] - 1])
        history[counts[_N_STEPS]] = objective
        counts[_N_STEPS] += 1


class _Steps(threading.local):
    """One thread's vectors for a step, and its recorded steps, of which the last is in use.

    There are several if kernels have decided in several ways, as on whether numbers underflow.
    """

    def __init__(self, size: int) -> None:
        self.given, self.result = np.empty(size), np.empty(size + 1)
        self.recorded: list[tuple[Array, Recording]] = []


class EM:
    """Steps on `source` for the `free` parameters, of models that differ from `like` in values."""

    def __init__(self, like: Model, source: Observations, free: Set[str]) -> None:
        self.source, self.free, self.layout = source, free, Layout(like)
        self.is_recordable = (
            type(source) is Observations
            and self.layout.size <= _MOST_RECORDED_NUMBERS
            and all(part.is_recordable for part in like.parts)
            and (like.constraints is None or like.constraints.is_recordable)
        )
        n_entries = source.n_rows * like.n_states
        self.steps_for_a_call = min(_ENTRIES_FOR_A_CALL // n_entries + 1, 128)
        self.steps_for_a_turn = _ENTRIES_FOR_A_TURN // n_entries

    @cached_property
    def blocks(self) -> Array:
        return free_blocks(self.layout, self.free)

    @cached_property
    def steps(self) -> _Steps:
        return _Steps(self.layout.size)


Watch = Callable[["Run", int], None]


class Run:
    """EM from `start`, with SQUAREM if it is `accelerated`."""

    def __init__(self, start: Model, em: EM, *, accelerated: bool, n_steps: int = 1000) -> None:
        """`n_steps` is the most that the run will be asked for."""
        if (constraints := start.constraints) is not None:
            start = constraints.entered(start, em.source.expect, em.free if n_steps else set())
        self.start = self._model = self._stepped = start
        self.em, self._model_at = em, 0
        self.n_steps, self.objective = 0, -math.inf  # That the latest step began with.
        self._records = em.is_recordable and n_steps >= _LEAST_STEPS
        self._blocks = em.blocks if accelerated else None
        # Plain steps in Python pass the model itself along, which spares copies of a large one.
        self._has_vector = accelerated or self._records
        self._iterates = np.empty((6 if accelerated else 1, em.layout.size * self._has_vector))
        if self._has_vector:
            em.layout.write(start, self._iterates[0])
        self._counts = np.array([0, 0, 1, _PLAIN])
        self._lengths, self._history = np.array([0.0, _FIRST_LONGEST]), np.empty(128)

    @classmethod
    def alone(
        cls, start: Model, source: Observations, free: Set[str], *, accelerated: bool, n_steps: int
    ) -> Self:
        """A run that shares its recorded steps with no other."""
        return cls(start, EM(start, source, free), accelerated=accelerated, n_steps=n_steps)

    @property
    def source(self) -> Observations:
        return self.em.source

    @property
    def n_passes(self) -> int:
        """Over the data. Extrapolations take some that do not count as steps."""
        return self._counts.item(_N_PASSES)

    @property
    def history(self) -> list[float]:
        """The objective that each step began with."""
        return self.latest(self.n_steps)

    def latest(self, count: int) -> list[float]:
        return self._history[self.n_steps - count : self.n_steps].tolist()

    @property
    def model(self) -> Model:
        """The result of the latest step."""
        if not self._has_vector:
            return self._stepped
        if self._model_at != self.n_steps:
            latest = self._iterates[self._counts.item(_N_ITERATES) - 1].copy()
            self._model, self._model_at = self.em.layout.read(latest, self._stepped), self.n_steps
        return self._model

    def advance(self, n_steps: int, stop: Stop = _NEVER, watch: Watch | None = None) -> bool:
        """Step until there have been `n_steps` in all, and say whether `stop` came before.

        `watch` is told how many steps there have been since its last call. It is called every few
        milliseconds, or after each step that takes longer.
        """
        steps = self.em.steps if self._has_vector else _Steps(0)
        while True:
            n_taken = self.n_steps
            until = min(n_steps, n_taken + (self.em.steps_for_a_call if self._records else 1))
            if until > len(self._history):
                self._history = np.resize(self._history, 2 * until)
            try:
                has_stopped = self._iterate(steps, until, stop) == _STOPPED
            finally:
                if n_steps_now := self._counts.item(_N_STEPS):
                    self.n_steps, self.objective = n_steps_now, self._history.item(n_steps_now - 1)
            if watch is not None:
                watch(self, self.n_steps - n_taken)
            if has_stopped or until == n_steps:
                return has_stopped

    def _iterate(self, steps: _Steps, until: int, stop: Stop) -> int:
        state = self._blocks, self._iterates, self._counts, self._lengths, self._history
        recorded, has_result = steps.recorded if self._records else [], False
        is_brief = self._blocks is not None or stop.least_progress >= 0
        n_likely = min(until - self.n_steps, _USUAL_STEPS if is_brief else until)
        while True:
            calls = recorded[-1][0] if recorded else _NO_CALLS
            arguments = calls, steps.given, steps.result, has_result, *state, until, stop
            is_long = recorded and n_likely > self.em.steps_for_a_turn
            outcome = out_of_turn(_iterate, *arguments) if is_long else _iterate(*arguments)
            if outcome != _NEEDS_STEP:
                return outcome
            has_result = True
            for older in range(len(recorded) - 2, -1, -1):
                if _replays(recorded[older][0]):
                    recorded.append(recorded.pop(older))
                    break
            else:
                self._step(steps)

    def _step(self, steps: _Steps) -> None:
        """Take the step that the loop asks for."""
        if not self._has_vector:
            steps.result[-1], self._stepped = em_step(self._stepped, self.source, self.em.free)
        elif self._counts[_KIND] == _PLAIN:
            self._step_vectors(steps)
        else:
            try:
                with np.errstate(all="ignore"):
                    self.em.layout.read(steps.given, self._stepped).checked()
                    self._step_vectors(steps)
            except ValueError:  # The extrapolation has left what the family or the data allow.
                steps.result[-1] = -math.inf

    def _step_vectors(self, steps: _Steps) -> None:
        layout, source, free = self.em.layout, self.source, self.em.free
        if not self._records:
            model = layout.read(steps.given.copy(), self._stepped)
            steps.result[-1], self._stepped = em_step(model, source, free)
            layout.write(self._stepped, steps.result)
            return
        with Recording() as recording:
            objective, model = em_step(layout.read(steps.given, self._stepped), source, free)
            layout.write(model, steps.result)
            _write_last(objective, steps.result)
        if recording.is_whole:
            steps.recorded.append((np.array(recording.words, np.int64), recording))
            del steps.recorded[:-_MOST_RECORDINGS]


@kernel
def _replays(calls: Array) -> bool:
    return replay(calls)


@kernel
def _write_last(value: float, vector: Array) -> None:
    vector[len(vector) - 1] = value
