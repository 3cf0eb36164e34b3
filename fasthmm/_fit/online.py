"""Stepwise EM: the usual M-step, on a running sum of statistics in which old batches fade.

A fit, a preset or an edit leaves parameters without statistics. They serve as an anchor, which
counts as so many rows and fades like the rest.
"""

import copy
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fasthmm._data import checks
from fasthmm._engine import Likelihoods, Statistics, Window, Wrapped, add_statistics
from fasthmm._fit.blending import are_alike, blended, entries, families, lifted
from fasthmm._fit.unseen import NO_EVENTS, Masks, find_unseen, restarted, still_unseen
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model, Sums
from fasthmm._model.observations import Observations
from fasthmm._typing import Array

DECAY = 0.6  # Of equal batches, number k makes a step of k ** -DECAY.
PRESET_ROWS = 10  # What preset parameters count as, for each state.
_INERTIA = 1.0  # Rows that hold a state where it is, so that one without evidence stays there.
# A fit to one batch takes rare events for all but impossible, which EM is slow to unlearn. So the
# next E-steps keep this many rows' worth for them.
_DOUBT = 20.0
_OCCUPANCY = "online occupancy"


@dataclass(frozen=True)
class Running:
    """All that one batch leaves for the next. It holds no observations."""

    values: dict[str, Any]  # A copy of the last result, by which edits are noticed.
    unseen: Masks  # Where it has zeros, or nearly, that are estimates and not structure.
    floors: list[Array | None]
    n_batches: int
    n_rows: float  # Weighted, like all rows here.
    anchor: dict[str, Any]
    anchor_rows: float
    doubt: float
    sums: Sums | None = None
    occupancy: Any = 0.0  # The rows of each state in `sums`.

    @classmethod
    def starting_at(cls, model: Model, origin: Model, n_rows: float, unseen: Masks) -> Self:
        """After `n_rows` rows have led from `origin` to `model`."""
        values, floors = _copied(model), list(map(_default_floor, families(origin.emission)))
        return cls(
            values, unseen, floors, 1, n_rows, values, n_rows, 0.0 if origin is model else _DOUBT
        )

    def unseen_in(self, values: Mapping[str, Any]) -> Masks:
        """Which entries of checked parameters are still the estimates of unseen events."""
        return still_unseen(self.unseen, self.values, values)

    def edited(self, values: Mapping[str, Any]) -> list[str]:
        """The names of the parameters that differ from the last result."""
        return [name for name, value in values.items() if _differ(value, self.values.get(name))]

    def opened(self, model: Model, free: Set[str], n_rows: float = NO_EVENTS) -> Model:
        """`model` with `n_rows` of room for whatever no preset or edit rules out."""
        values, reserve = model.values(), min(n_rows / self.n_rows, 0.1)
        unseen = self.unseen_in(values)
        for name, _, domain, _ in model.parameters():
            if name in free and (fixed := _at_edge(values[name], domain)) is not None:
                if name in unseen:
                    fixed &= ~unseen[name]
                values[name] = lifted(values[name], domain, fixed, reserve)
        return restarted(model.with_values(values), unseen, free).constrained()

    def moved_to(self, model: Model) -> Self:
        """With `model` in place of the result of a first fit."""
        values = _copied(model)
        return replace(self, values=values, anchor=values)

    def step(self, model: Model, batch: Observations, free: Set[str]) -> tuple[Model, Self]:
        """Learn from a batch, for which `model` is freshly prepared. `self` does not change."""
        values = model.values()
        edited = values.keys() != self.values.keys() or self.edited(values)
        floors = _keep_least_floors(model.emission, self.floors)
        model = self.opened(model, free)
        past = replace(self, unseen={})
        if edited:
            held = self.anchor_rows + float(np.sum(self.occupancy))
            past = replace(past, anchor=_copied(model), anchor_rows=held, sums=None, occupancy=0.0)
        doubting = past.opened(model, free, self.doubt / self.n_batches**2)
        now = past._with_batch(*_expect(doubting, batch))
        assert now.sums is not None

        # Priors weigh against every row so far, not just against those that have not faded.
        target = doubting.m_step(_scaled(now.sums, now.n_rows / now.occupancy.sum()), free)
        anchored = np.full(model.n_states, now.anchor_rows / model.n_states)
        held_back = blended(model, now.anchor, anchored, _INERTIA, free)
        result = blended(held_back, target.values(), now.occupancy, anchored + _INERTIA, free)
        result = target.with_values(result.values())  # With what else the M-step has set.
        unseen = find_unseen(result, model, now.n_rows, now.n_rows)
        result = self.starting_at(result, model, now.n_rows, unseen).opened(result, free)
        return result, replace(now, values=_copied(result), unseen=unseen, floors=floors)

    def _with_batch(self, sums: Sums, occupancy: Array) -> Self:
        """Each row weighs the same on arrival, and the past shrinks to a window that grows."""
        n_batches, n_rows = self.n_batches + 1, self.n_rows + float(occupancy.sum())
        room = n_rows / n_batches * (n_batches**DECAY - 1)
        kept = min(room / (self.anchor_rows + float(np.sum(self.occupancy))), 1.0)
        if self.sums is not None:
            past = _scaled(self.sums, kept)
            add_statistics(sums.transitions, past.transitions)
            add_statistics(sums.emission, past.emission)
            sums = sums._replace(starts=sums.starts + past.starts)
        return replace(
            self,
            n_batches=n_batches,
            n_rows=n_rows,
            anchor_rows=kept * self.anchor_rows,
            sums=sums,
            occupancy=occupancy + kept * self.occupancy,
        )


def _differ(value: Any, other: Any) -> bool:
    """Anything but what a fit leaves, such as a list, is the user's own."""
    is_sparse = checks.is_sparse(value) and value.format == "csr"
    if not (is_sparse or isinstance(value, np.ndarray | np.float64)) or value.dtype != np.float64:
        return True
    if other is None or not are_alike(value, other):
        return True
    if entries(value).tobytes() == entries(other).tobytes():
        return False
    # Some estimators keep their parameters in a form that rounds.
    return not (abs(entries(value) - entries(other)) <= 1e-14 * abs(entries(other))).all()


def _copied(model: Model) -> dict[str, Any]:
    return {name: value.copy() for name, value in model.values().items()}


def _at_edge(value: Any, domain: str) -> Array | None:
    """Which entries make something impossible, if the domain has such values."""
    if domain == "probability":
        return np.asarray((value == 0) | (value == 1))
    return np.asarray(entries(value) == 0) if domain in ("simplex", "non-negative") else None


def _scaled(sums: Sums, weight: float) -> Sums:
    sums = copy.deepcopy(sums)
    for statistics in (sums.transitions, sums.emission):
        for name in statistics:
            statistics[name] *= weight
    return sums._replace(starts=sums.starts * weight)


def _default_floor(family: Emission) -> Array | None:
    return None if getattr(family, "min_covar", None) else getattr(family, "_floor", None)


def _keep_least_floors(emission: Emission, earlier: list[Array | None]) -> list[Array | None]:
    """A small batch hides the data's resolution, so it must not raise the floor on variances."""
    parts: list[Any] = list(families(emission))
    for family, floor in zip(parts, earlier, strict=False):
        own = _default_floor(family)
        if own is not None and floor is not None and np.shape(own) == np.shape(floor):
            family._floor = np.minimum(own, floor)
    return list(map(_default_floor, parts))


def _expect(model: Model, batch: Observations) -> tuple[Sums, Array]:
    """The E-step, and the expected number of rows in each state."""
    n_states, model = model.n_states, model.expanded()
    family = model.emission
    counting = family.replace(
        likelihoods=lambda data: _Counting(family.likelihoods(data), model.n_states)
    )
    sums = batch.expect(model._replace(emission=counting))
    return sums, sums.emission.pop(_OCCUPANCY).reshape(n_states, -1).sum(axis=1)


class _Counting(Wrapped):
    """`likelihoods`, with one more statistic."""

    def __init__(self, likelihoods: Likelihoods, n_states: int) -> None:
        super().__init__(likelihoods)
        self.n_states = n_states

    def new_statistics(self) -> Statistics:
        return self.likelihoods.new_statistics() | {_OCCUPANCY: np.zeros(self.n_states)}

    def accumulate(self, window: Window, observed: Any, weights: Array, sums: Statistics) -> None:
        sums[_OCCUPANCY] += weights[window.begin : window.end].sum(axis=0).sum(axis=1)
        self.likelihoods.accumulate(window, observed, weights, sums)
