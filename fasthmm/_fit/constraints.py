"""Fixed and tied values: reading them, keeping them, and the M-step under them."""

import math
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from fasthmm._data import checks
from fasthmm._data.dataframes import frame_names
from fasthmm._fit.blending import entries, with_entries
from fasthmm._fit.coordinates import HELD, basis, eigen, own_groups, row_numbers, row_offsets
from fasthmm._fit.newton import climb
from fasthmm._fit.unseen import Masks
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model, Sums
from fasthmm._model.part import Parameter, Part
from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array

_NO_ROWS = np.zeros(1, np.int64)
_MOST_SWEEPS, _ROUNDING, _SLACK = 10_000, 1e-14, 1e-9  # The last two are errors of a row's sum.
_MOST_REPAIRS = 60


class Rule(NamedTuple):
    """What holds for the stored entries of one parameter."""

    parameter: Parameter
    fixed: Array  # NaN where it is free.
    groups: Array  # The first of the entries that must equal it.
    states: Array  # The state whose weight it has in their mean.
    offsets: Array  # Of its distributions, if it has any.

    def applied(self, value: Any, weights: Array, owners: Array | None = None) -> Any:
        """A value nearby that obeys. Tied entries take their mean, under `weights[owners]`."""
        new, owners = recordable.copy(entries(value)), self.states if owners is None else owners
        is_angle, scratch = self.parameter.domain == "angle", np.empty((2, new.size))
        given = self.fixed, self.groups, owners, self.offsets, weights
        _constrain(*given, is_angle, scratch, new.reshape(-1))
        if self.parameter.domain == "covariance" and not self.keeps_definite(new.shape):
            recordable.give_up()
            self._make_definite(new)
        return with_entries(value, new)

    def keeps_definite(self, shape: tuple[int, ...]) -> bool:
        """Whether whole matrices are fixed, tied or free, and so need no check."""
        size = shape[-1] ** 2
        is_fixed = (self.fixed == self.fixed).reshape(-1, size)
        own = own_groups(self.parameter, np.empty(shape)).reshape(-1, size)
        shifts = self.groups.reshape(-1, size) - own
        return not (np.ptp(is_fixed * 1, axis=1).any() or np.ptp(shifts, axis=1).any())

    def _make_definite(self, matrices: Array) -> None:
        """Shrink the free covariances and raise the free variances, for as long as that takes."""
        factors = np.where(np.eye(matrices.shape[-1], dtype=bool), 1.2, 0.7)
        factors = np.where(np.isnan(self.fixed).reshape(matrices.shape), factors, 1.0)
        for _ in range(_MOST_REPAIRS):
            deviations = np.sqrt(abs(matrices.diagonal(0, -2, -1))) + 1e-300
            if eigen(matrices / deviations[..., None] / deviations[..., None, :])[0].min() > 1e-12:
                return
            matrices *= factors

    def is_unchanged_by(self, renaming: Array, shape: tuple[int, ...]) -> bool:
        """Whether it says the same once the states are renamed."""
        if self.fixed.size != math.prod(shape):  # Sparse transitions tell states apart anyway.
            return False
        fixed, groups = self.take_states(renaming, shape)[1:3]
        return np.array_equal(fixed, self.fixed, equal_nan=True) and np.array_equal(
            groups, self.groups
        )

    def take_states(self, states: Array, shape: tuple[int, ...]) -> "Rule":
        """Its fixed values and ties, for comparing and counting."""
        taken = np.arange(self.fixed.size).reshape(shape)
        for axis in self.parameter.state_axes:
            taken = taken.take(states, axis)
        taken = taken.ravel()
        return self._replace(fixed=self.fixed[taken], groups=_firsts(self.groups[taken]))


@dataclass(frozen=True)
class Constraints:
    """The `fixed` and `tied` settings, for models of one shape.

    The quick M-step takes the parts' own, and then the nearest values that obey. It can be
    replayed, and it is the maximum where states share a variance, a rate or a distribution. The
    exact M-step goes on from there by Newton's method.
    """

    rules: Mapping[str, Rule]
    shapes: Mapping[str, tuple[int, ...]]
    n_states: int
    is_exact: bool = True

    @classmethod
    def read(cls, example: Model, fixed: Any, tied: Any) -> Self:
        """Check the settings against `example`, a model in which every parameter is set."""
        values = example.values()
        fixed, tied = _by_name(fixed, "fixed", values), _by_name(tied, "tied", values)
        named = [each for each in example.parameters() if each.name in fixed | tied]
        shapes = {each.name: values[each.name].shape for each in named}
        constraints = cls({}, shapes, example.n_states)
        for parameter in named:  # In turn, since zeros in `transmat` decide which log-odds exist.
            name, value = parameter.name, values[parameter.name]
            held = _held_entries(example).get(name)
            rule = _read_rule(parameter, value, fixed.get(name), tied.get(name), held)
            constraints = replace(constraints, rules={**constraints.rules, name: rule})
            example = constraints.applied(example)
            try:
                if parameter.domain == "simplex":
                    _require_sums(rule, example.values()[name])
                example.checked()
            except ValueError as error:
                raise ValueError(f"no {name} can be as fixed and tied ask: {error}") from None
        return constraints

    @property
    def is_recordable(self) -> bool:
        rules = self.rules.items()
        return not self.is_exact and all(
            rule.parameter.domain != "covariance" or rule.keeps_definite(self.shapes[name])
            for name, rule in rules
        )

    def on(self, model: Model, is_exact: bool) -> Model:
        """`model`, ready for exact M-steps or for quick ones."""
        emission = model.emission.keeping_rows(is_exact)
        return model._replace(emission=emission, constraints=replace(self, is_exact=is_exact))

    def without(self, name: str) -> Self:
        return replace(self, rules={key: rule for key, rule in self.rules.items() if key != name})

    def fixed_entries(self) -> dict[str, Array]:
        return {name: rule.fixed == rule.fixed for name, rule in self.rules.items()}

    def is_unchanged_by(self, renaming: Array) -> bool:
        rules = self.rules.items()
        return all(rule.is_unchanged_by(renaming, self.shapes[name]) for name, rule in rules)

    def count_free(self, model: Model, free: Set[str]) -> dict[str, int]:
        """Of the parameters that it touches. `model` may lack the last states, as after a merge."""
        rules, values, counts = dict(self.rules), model.values(), {}
        for name, rule in self.rules.items() if model.n_states < self.n_states else ():
            rules[name] = rule.take_states(np.arange(model.n_states), self.shapes[name])
        for part in model.parts:
            for name, groups in _free_groups(part, rules, free & rules.keys(), {}).items():
                counts[name] = len(basis(groups, values[name], rules[name].parameter.domain)[0])
        return counts

    def states_are_alike(self) -> bool:
        if (n_states := self.n_states) == 1:
            return True
        renamings = np.r_[1, 0, 2:n_states], np.roll(np.arange(n_states), 1)
        return all(map(self.is_unchanged_by, renamings))

    def applied(self, model: Model, weights: Array | None = None) -> Model:
        """A model nearby that obeys. A search may rename parameters, which are then left alone."""
        values, weights = model.values(), np.ones(self.n_states) if weights is None else weights
        rules = [(name, rule) for name, rule in self.rules.items() if name in values]
        return model.with_values(
            {name: rule.applied(values[name], weights) for name, rule in rules}
        )

    def entered(self, model: Model, expect: Callable[[Model], Sums], free: Set[str]) -> Model:
        """A start that obeys, and keeps the states of `model` even where the nearest would not."""
        nearest = self.applied(model)
        if not (self.is_exact and free) or self._are_alike(model, nearest):
            return nearest
        return self.applied(self.m_step(model, expect(model), free))

    def _are_alike(self, model: Model, nearest: Model) -> bool:
        old, new = model.values(), nearest.values()
        names = self.rules.keys() & old.keys()
        return all(np.allclose(entries(old[name]), entries(new[name]), 1e-7, 0) for name in names)

    def m_step(self, model: Model, sums: Sums, free: Set[str]) -> Model:
        weights, counts = np.ones(self.n_states), model.transitions.counts(sums.transitions)
        if counts is not None:
            _count_rows(sums.starts, counts, weights)
        if not self.is_exact:
            stepped = model._replace(constraints=None).m_step(sums, free)
            return self.applied(stepped._replace(constraints=self), weights)
        step = partial(self._maximize, weights)
        statistics = sums.starts, model.start.joined(sums.starts, sums.transitions), sums.emission
        pairs = zip(model.parts, statistics, strict=True)
        return model.with_parts([part.m_step_by(step, own, free) for part, own in pairs])

    def _maximize(
        self, weights: Array, part: Any, statistics: Any, free: Set[str], prefix: str
    ) -> Any:
        """A generalised M-step for one part: it raises Q, unless Q is at its maximum."""
        target, old = part.m_step(statistics, free), part.values()
        rules = {name: self.rules[prefix + name] for name in old if prefix + name in self.rules}
        if not rules:
            return target
        new = target.values()
        for name, rule in rules.items():
            old[name] = rule.applied(old[name], weights)
            if rule.parameter.domain == "simplex":  # This gives each distribution its count.
                rows, shares = row_numbers(new[name]), entries(new[name]).ravel()
                counts = np.bincount(rows, shares * target.q_function(statistics)[1][name].ravel())
                new[name] = rule.applied(new[name], np.fmax(counts, 0), rows)
            else:
                new[name] = rule.applied(new[name], weights)
        starts = [target.with_values(new), target.with_values(old)]
        found = [start.q_function(statistics) for start in starts]
        best = int(not found[0][0] >= found[1][0] - 1e-13 * abs(found[1][0]))
        groups, (value, gradient) = _free_groups(starts[best], rules, free, {}), found[best]
        result = climb(starts[best], statistics, groups, value, gradient, weights.sum())
        if result is starts[0] or not (on_floor := _on_floor(result, self.n_states)):
            return result
        # Only the family's own M-step knows its floors, so what has reached one is left to that.
        values = starts[best].values()
        for name in on_floor.keys() & groups.keys():
            is_held = np.isin(groups[name], groups[name][on_floor[name]])
            groups[name] = np.where(is_held, HELD, groups[name])
            values[name] = np.where(is_held.reshape(new[name].shape), new[name], values[name])
        value, gradient = (start := target.with_values(values)).q_function(statistics)
        return climb(start, statistics, groups, value, gradient, weights.sum())


def _on_floor(part: Any, n_states: int) -> dict[str, Array]:
    """Masks of the spreads and shapes in those states and columns that only a floor holds up."""
    if not isinstance(part, Emission):
        return {}
    try:
        collapsed = part.unimodal().collapsed()
    except NotImplementedError:  # Its likelihood is bounded.
        return {}
    masks, values = {}, part.values()
    for name, _, domain, axes in part.parameters() if collapsed.any() else ():
        size = values[name].size
        if domain in ("positive", "non-negative", "covariance"):
            by_state = np.asarray(collapsed.reshape(n_states if axes else 1, -1).any(axis=1))
            is_alike = size == collapsed.size and domain != "covariance"
            masks[name] = collapsed.ravel() if is_alike else by_state.repeat(size // len(by_state))
    return masks


def free_groups(model: Model, free: Set[str], unseen: Masks) -> dict[str, Array]:
    """The entries that a fit chooses, as `Coordinates` takes them. Zeros at `unseen` count."""
    rules = model.constraints.rules if isinstance(model.constraints, Constraints) else {}
    by_part = (_free_groups(part, rules, free, unseen) for part in model.parts)
    return {name: groups for each in by_part for name, groups in each.items()}


def preset_zeros(value: Any, unseen: Array | None) -> Array:
    return np.asarray((entries(value) == 0) & (True if unseen is None else ~unseen))


def _free_groups(
    part: Part, rules: Mapping[str, Rule], free: Set[str], unseen: Masks
) -> dict[str, Array]:
    groups, values, structural = {}, part.values(), part.held_entries()
    for parameter in part.parameters():
        if (name := parameter.name) not in free:
            continue
        held = np.ravel(structural.get(name, False))
        if parameter.domain == "simplex":
            held = held | preset_zeros(values[name], unseen.get(name)).ravel()
        if name in rules:
            held = held | ~np.isnan(rules[name].fixed)
        own = rules[name].groups if name in rules else own_groups(parameter, values[name])
        groups[name] = np.where(held, HELD, own)
    return groups


# Reading the settings.


def _by_name(setting: Any, what: str, values: Mapping[str, Any]) -> dict[str, Any]:
    valid = ", ".join(map(repr, values))
    if not isinstance(setting, Mapping | None):
        raise ValueError(f"{what} must be a dict with keys among {valid}, but is {setting!r:.100}")
    for name, value in (setting or {}).items():
        if name not in values:
            raise ValueError(f"{what} names {name!r}, but the model's parameters are {valid}")
        if not isinstance(value, list | tuple) and frame_names(value) is not None:
            raise ValueError(f"{what}[{name!r}] is a frame: pass an array, in the data's order")
    given = (setting or {}).items()
    return {name: value for name, value in given if value is not None and value is not False}


def _held_entries(model: Model) -> dict[str, Array]:
    return {name: mask for part in model.parts for name, mask in part.held_entries().items()}


def _read_rule(parameter: Parameter, value: Any, fixed: Any, tied: Any, held: Array | None) -> Rule:
    name, shape, axes = parameter.name, value.shape, parameter.state_axes
    own = own_groups(parameter, value)
    states = np.zeros(value.size, np.int64)
    if axes and checks.is_sparse(value):
        states = row_numbers(value)
    elif axes and not (parameter.domain == "simplex" and value.ndim == 1):
        states = np.indices(shape)[axes[0]].ravel()
    labels = np.full(value.size, -1) if tied is None else _read_labels(parameter, value, tied)
    values = np.full(value.size, np.nan) if fixed is None else _read_fixed(parameter, value, fixed)
    if held is not None:
        held = held.ravel()
        if (held & (values == values) & (values != 0)).any() or (held.all() and tied is not None):
            raise ValueError(
                f"some entries of {name} are no parameters of this model, and can be fixed only at "
                "0. Such are those of staying and of impossible transitions, and with covariates "
                "all of transmat"
            )
        labels = np.where(held, -1, labels)
    if parameter.domain == "covariance":
        mirrored = labels.reshape(shape).swapaxes(-1, -2).ravel()
        if ((labels != mirrored) & (labels >= 0) & (mirrored >= 0)).any():
            raise ValueError(f"tied[{name!r}] must be symmetric, as a covariance is")
        labels = np.maximum(labels, mirrored)
    groups = _firsts(np.where(labels >= 0, labels, -1 - own))
    shared = np.full(value.size, np.nan)
    np.fmax.at(shared, groups, values)
    if len(clashes := np.flatnonzero(values < shared[groups])):
        raise ValueError(
            f"fixed[{name!r}] has both {values[clashes[0]]} and {shared[groups[clashes[0]]]} for "
            "entries that must be equal"
        )
    offsets = row_offsets(value) if parameter.domain == "simplex" else _NO_ROWS
    return Rule(parameter, shared[groups], groups, states, offsets)


def _read_fixed(parameter: Parameter, value: Any, given: Any) -> Array:
    what, shape = f"fixed[{parameter.name!r}]", value.shape
    if given is True:
        raise ValueError(f"{what} must hold the values, with NaN for those that are free")
    array = checks.as_floats(given.toarray() if checks.is_sparse(given) else given, what)
    if np.isinf(array).any():
        raise ValueError(f"{what} must be finite, or NaN for what is free")
    if parameter.domain in ("simplex", "probability") and ((array < 0) | (array > 1)).any():
        raise ValueError(f"{what} must lie from 0 to 1, or be NaN for what is free")
    is_square = array.ndim == len(shape) + 1 > 2 and array.shape[-2:] == shape[-1:] * 2
    if is_square and parameter.domain == "positive":  # Variances, as diagonal matrices.
        if np.nan_to_num(array * (1 - np.eye(shape[-1]))).any():
            raise ValueError(f"{what} has covariances, but the model has only variances")
        array = array.diagonal(0, -2, -1)
    if parameter.state_axes and array.shape == shape[:1] and len(shape) > 1:
        if shape[-1] == shape[0] > 1:
            raise ValueError(f"{what} could run along either axis: give it the shape {shape}")
        array = array.reshape(-1, *[1] * (len(shape) - 1))
    try:
        array = np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(f"{what} has shape {array.shape}, which does not fit {shape}") from None
    if not checks.is_sparse(value):
        return array.flatten()
    stored = array[value.tocoo().coords]
    if np.count_nonzero(array > 0) > np.count_nonzero(stored > 0):
        raise ValueError(f"{what} is positive where the sparse matrix has no entry")
    return stored


def _read_labels(parameter: Parameter, value: Any, given: Any) -> Array:
    """A label for each stored entry, which is negative where it is not tied."""
    what, shape, axes = f"tied[{parameter.name!r}]", value.shape, parameter.state_axes
    if given is True or given is np.True_:
        if not axes:
            return np.full(value.size, -1)
        given = np.zeros(shape[axes[0]], np.int64)
    labels = np.asarray(given) if np.iterable(given) else np.array(None)
    by_state = (shape[axes[0]],) if axes else shape
    if labels.ndim == len(shape) and all(
        n in (1, m) for n, m in zip(labels.shape, shape, strict=True)
    ):
        labels = np.broadcast_to(labels, shape)
    if labels.dtype.kind not in "iu" or labels.shape not in (shape, by_state):
        shapes = " or ".join(map(str, dict.fromkeys([by_state, shape])))
        raise ValueError(f"{what} must be True, or integers of shape {shapes}: {given!r:.100}")
    labels = np.where(
        labels < 0, -1, np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
    )
    if checks.is_sparse(value):
        rows, columns = value.tocoo().coords
        if labels.ndim == 2:
            return labels[rows, columns]
        return np.where(labels[rows] < 0, -1, labels[rows] * shape[1] + columns)
    if labels.shape == shape:
        return labels.ravel()
    within = np.arange(value.size // len(labels)).reshape(np.delete(shape, axes[0]))
    if parameter.domain == "covariance":
        within = np.minimum(within, within.swapaxes(-1, -2))
    labels = labels.reshape(-1, *[1] * within.ndim)
    return np.moveaxis(np.where(labels < 0, -1, labels * within.size + within), 0, axes[0]).ravel()


def _firsts(labels: Array) -> Array:
    """For each position, the first that has the same label."""
    _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return firsts[inverse]


def _require_sums(rule: Rule, value: Any) -> None:
    sums = np.bincount(row_numbers(value), entries(value).ravel())
    if (wrong := ~(abs(sums - 1) < _SLACK)).any():
        raise ValueError(f"its row {wrong.argmax()} would sum to {sums[wrong.argmax()]:.10g}")


@kernel
def _count_rows(starts: Array, transitions: Array, out: Array) -> None:
    """The expected number of rows in each state."""
    for j in range(len(out)):
        out[j] = starts[j]
        for i in range(len(out)):
            out[j] += transitions[i, j]


@kernel
def _constrain(
    fixed: Array,
    groups: Array,
    owners: Array,
    offsets: Array,
    weights: Array,
    is_angle: bool,
    sums: Array,
    values: Array,
) -> None:
    """Set the fixed `values` and average the tied, and in turn scale each row's free ones.

    Only ties that cross distributions in part take more than two sweeps. `sums` is scratch.
    """
    for sweep in range(_MOST_SWEEPS):
        for i in range(len(values)):
            first, weight = groups[i], weights[owners[i]] + 1e-100
            change = values[i] - values[first]
            if is_angle:
                change -= 2 * math.pi * math.floor(change / (2 * math.pi) + 0.5)
            sums[0, first] = weight + (sums[0, first] if first < i else 0.0)
            sums[1, first] = weight * change + (sums[1, first] if first < i else 0.0)
        for i in range(len(values)):
            mean = values[groups[i]]
            if groups[i] == i and sums[1, i] != 0:
                mean += sums[1, i] / sums[0, i]
                if is_angle:
                    mean -= 2 * math.pi * math.floor(mean / (2 * math.pi) + 0.5)
            values[i] = fixed[i] if fixed[i] == fixed[i] else mean
        is_done = True
        for row in range(len(offsets) - 1 if sweep < _MOST_SWEEPS - 1 else 0):
            rest, total, count = 1.0, 0.0, 0
            for i in range(offsets[row], offsets[row + 1]):
                if fixed[i] == fixed[i]:
                    rest -= fixed[i]
                else:
                    total, count = total + values[i], count + 1
            rest = rest if rest > _ROUNDING else 0.0
            if abs(total - rest) <= _ROUNDING * (1 + count / 50) * rest:
                continue
            for i in range(offsets[row], offsets[row + 1]):
                if fixed[i] != fixed[i]:
                    values[i] = values[i] / total * rest if total > 0 else rest / count
                    is_done = False
        if is_done:
            return
