"""Tied values, on which a state of a continuous family can gain any likelihood that it likes.

One principle deals with them. Where a model may owe something to ties, it is compared with others
on data that has none. A value that rounding has tied is spread over the interval that rounds to it.
Any other becomes a discrete outcome, whose chance may differ by state. A state then gains from
ties only as far as it predicts when they come.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Set
from functools import cached_property, reduce
from typing import NamedTuple, cast

import numpy as np
from scipy.ndimage import uniform_filter1d

from fasthmm import _engine as engine
from fasthmm._data import Dataset, Schema
from fasthmm._fit.em import em_step
from fasthmm._fit.search.assigned import assigned_statistics, posteriors
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array
from fasthmm.emissions.bernoulli import Bernoulli
from fasthmm.emissions.independent import Independent

_ROUNDING = 1.5e-8  # Of a column's range. Values that agree to half the digits are tied.
_LEAST_TIES, _NEARLY_ALL = 5, 0.9
_NEIGHBOURS = 8  # Distinct values on either side, which show how often rounding repeats one.
_FEW_VALUES = 4  # A column with no more is a set of outcomes, and no rounded measurement.
_MOST_REMEMBERED = 8
_MOST_OUTCOMES = 16  # In a column. Rarer ones share the last.


class Column(NamedTuple):
    """The ties of one column. Group 0 holds the values that are not tied."""

    groups: Array  # Of each row.
    is_continuous: Array  # Of each row: neither missing nor with a probability of its own.
    in_excess: Array  # Of each group: whether it is larger than rounding can explain.
    is_rounded: Array  # Of each group: whether it is an ordinary point of a grid.


class Ties:
    """The ties of a sample. A mask in the sample's shape picks some of its values."""

    def __init__(self, sample: Observations, model: Model, free: Set[str]) -> None:
        """Of `model`, only the family counts."""
        self.sample, self.model, self.free = sample, model, free
        self.nothing = np.zeros(sample.data.values.shape, bool)
        self._overruled: deque[Model] = deque(maxlen=_MOST_REMEMBERED)
        self._latest: tuple[Model | None, Array] = None, self.nothing

    def of(self, sample: Observations) -> "Ties":
        """Those of another sample of the same data."""
        ties = Ties(sample, self.model, self.free)
        ties._overruled = self._overruled
        return ties

    @cached_property
    def columns(self) -> dict[int, Column]:
        """Those that vary, and whose family has a density."""
        found, data = {}, self.sample.data
        for family, columns, _ in self.model.emission.column_groups(data):
            if (values := family.continuous(data.select_columns(columns))) is not None:
                found |= dict(zip(columns, map(_find_ties, values.T), strict=True))
        return {position: column for position, column in found.items() if column is not None}

    def suspects(self, model: Model) -> Array:
        """The values that are tied in excess, and those that `model` has collapsed on."""
        if self._latest[0] is not model:
            self._latest = model, self._find_suspects(model)
        return self._latest[1]

    def contested(self) -> Array:
        """The suspects of the latest models that were overruled."""
        return reduce(np.logical_or, map(self._find_suspects, self._overruled), self.nothing)

    def _find_suspects(self, model: Model) -> Array:
        mask, data = self.nothing.copy(), self.sample.data
        for whole, positions, _ in model.emission.column_groups(data):
            family = whole.unimodal()
            own = {i: self.columns[at] for i, at in enumerate(positions) if at in self.columns}
            if not own:
                continue
            on_floor, part = family.collapsed(), data.select_columns(positions)
            n_states, likelihoods = len(on_floor), family.likelihoods(part)
            densities = engine.log_densities(likelihoods, n_states, part.bounds, 0, part.n_rows)
            states = densities.argmax(axis=1)
            # A few rows can be fitted all too well without any tie.
            n_parameters = sum(family.count_free(family.values().keys()).values()) / n_states
            has_few = np.bincount(states, minlength=n_states) * len(positions) < 2 * n_parameters
            for i, column in own.items():
                chosen = column.in_excess | _holds_a_state(column, states, densities)
                collapsed = (on_floor[:, i] | has_few & ~column.is_rounded.any())[states]
                mask[:, positions[i]] = (chosen[column.groups] | collapsed) & column.is_continuous
        return mask

    def _hit(self, mask: Array) -> Iterator[tuple[Column, Array]]:
        return ((column, column.groups[mask[:, at]]) for at, column in self.columns.items())

    def are_heavy(self, mask: Array) -> bool:
        """Whether `mask` holds real ties, and not just the few rows of some state."""
        return any(groups.any() for _, groups in self._hit(mask))

    def _are_rounded(self, mask: Array) -> bool:
        return any(column.is_rounded[groups].any() for column, groups in self._hit(mask))

    def overrules(self, rival: Model, favourite: Model, *, is_refitted: bool = False) -> bool:
        """Whether `favourite`, which has the higher likelihood, has only ties to thank for that.

        `is_refitted` says that the rival's states come from a fit to the untied data.
        """
        own = self.suspects(favourite) | (is_refitted and self.contested())
        if not own.any():
            return False
        # A state on one point of a grid claims more precision than the data has.
        is_too_precise = self._are_rounded(self.suspects(favourite))
        others = self.suspects(rival)
        if is_too_precise != self._are_rounded(others):
            overruled = is_too_precise
        else:
            untied = Untied(self, own | others)
            (before, by_row), (to_beat, by_its_row) = map(untied.scores, (rival, favourite))
            # Two standard errors (Vuong, 1989), unless the few tied rows could not sway it so far.
            gains, n_tied = by_row - by_its_row, np.count_nonzero(own.any(axis=1))
            variance = min(4 * len(gains) * gains.var(), n_tied * self.sample.mean_weight**2)
            overruled = gains.sum() > math.sqrt(variance)
            # Adjusting would forgive a rival that has stretched a state to reach far values.
            if is_refitted or not self.are_heavy(own):
                overruled &= before > to_beat
        if overruled and self.are_heavy(own):
            self._overruled.append(favourite)
        return bool(overruled)


class Untied:
    """The sample of `ties`, and its models, rid of the values in `mask` and of their like."""

    def __init__(self, ties: Ties, mask: Array) -> None:
        self.plain, data = ties.sample, ties.sample.data
        values, outcomes = data.values.astype(np.float64), np.zeros(mask.shape, np.int64)
        is_heavy = ties.are_heavy(mask)
        for at, (groups, seen, in_excess, is_rounded) in ties.columns.items():
            is_outcome, is_on_grid = mask[:, at], is_rounded[groups]
            if is_heavy:  # A state would fall on the other tied values next.
                is_outcome = (is_outcome | (groups > 0)) & ~is_on_grid
            if is_heavy and is_on_grid.any():
                spread = _dequantised(values[seen, at], is_on_grid[seen], at)
                values[seen, at] = np.where(in_excess[groups[seen]], values[seen, at], spread)
            outcomes[:, at] = (1 + groups) * is_outcome
        self.dequantised = self.plain.with_data(Dataset(values, data.bounds, data.schema))
        untied = np.where(outcomes > 0, np.nan, values)
        untied = np.column_stack([untied, *_indicators(outcomes, values == values)])
        self.sample = self.plain.with_data(Dataset(untied, data.bounds, Schema(None, {})))
        columns = tuple(range(untied.shape[1]))
        self._keys = columns[: data.n_columns], columns[data.n_columns :]
        are_free = [*(name in ties.free for name in ties.model.values()), True]
        self.free = set(itertools.compress(self.joined(ties.model).values(), are_free))

    def parted(self, joined: Model) -> tuple[Model, Array | None]:
        """The reverse of `joined`."""
        family, *chances = cast(Independent, joined.emission).parts.values()
        return joined._replace(emission=family), chances[0].probs if chances else None

    def joined(self, model: Model, chances: Array | None = None) -> Model:
        """`model`, with the chances of the outcomes in each state as more parameters."""
        parts: dict[tuple[int, ...], Emission] = {self._keys[0]: model.emission}
        if self._keys[1]:
            parts[self._keys[1]] = Bernoulli(chances)
        return model._replace(emission=Independent(parts))

    def scores(self, model: Model) -> tuple[float, Array]:
        """The log-likelihood of `model` as it is, and that of each row once it has adjusted."""
        n_states, shares = model.n_states, posteriors(model, self.plain)
        even = self.joined(model, np.full((n_states, len(self._keys[1])), 0.5))
        sums = assigned_statistics(even.emission, self.sample, shares, n_states)
        starts = [even._replace(emission=even.emission.m_step(sums, self.free))]
        refitted, chances = self.parted(starts[0])
        if (
            chances is not None
        ):  # Its states may tell when ties come, or just have had to take them.
            starts.append(self.joined(refitted, np.tile(chances.mean(axis=0), (n_states, 1))))
        adjusted = (em_step(start, self.sample, self.free)[1] for start in starts)
        as_it_is = self._by_row(self.joined(model, chances)).sum()
        return as_it_is, max(map(self._by_row, adjusted), key=np.sum)

    def _by_row(self, model: Model) -> Array:
        n_rows = self.sample.n_rows
        predictions = np.empty((n_rows, model.n_states)), np.empty((n_rows, 1))
        engine.filter_states(self.sample.problem(model), None, predictions)
        return predictions[1][:, 0] * self.sample.row_weights()


def _find_ties(values: Array) -> Column | None:
    """None if there is one value at most."""
    seen = values == values
    ordered = np.sort(values[seen])
    if not len(ordered):
        return None
    tail = len(ordered) // 20
    is_first = np.diff(ordered, prepend=-np.inf) > _ROUNDING * (ordered[-1 - tail] - ordered[tail])
    firsts = np.flatnonzero(is_first)
    repeats = np.diff(firsts, append=len(ordered)) - 1.0
    is_tied = repeats >= _LEAST_TIES - 1
    if len(firsts) == 1:
        return None
    if not is_tied.any():
        return Column(np.zeros(len(values), np.int64), seen, np.zeros(1, bool), np.zeros(1, bool))
    size, padded = 2 * _NEIGHBOURS + 1, np.pad(repeats, 1)
    nearby = (size * uniform_filter1d(repeats, size, mode="constant") - repeats) / (size - 1)
    usual = np.maximum(nearby, np.maximum(padded[:-2], padded[2:]))
    in_excess = (repeats > 4 * usual + _LEAST_TIES - 1.5)[is_tied]
    numbers = is_tied.cumsum() * is_tied
    groups = numbers[ordered[firsts].searchsorted(values, "right") - 1] * seen
    is_rounded = ~in_excess & (len(firsts) > _FEW_VALUES)
    return Column(groups, seen, np.append(False, in_excess), np.append(False, is_rounded))


def _holds_a_state(column: Column, states: Array, densities: Array) -> Array:
    """Which groups of ties make up nearly all of a state. A stray row may keep it off its floor."""
    groups, n_groups = column.groups, len(column.in_excess)
    holds = np.zeros(n_groups, bool)
    if n_groups == 1:
        return holds
    rows, tied = np.bincount(states, column.is_continuous), groups > 0
    pairs, counts = np.unique(states[tied] * n_groups + groups[tied], return_counts=True)
    for pair in pairs[counts > _NEARLY_ALL * rows[pairs // n_groups]].tolist():
        state, group = divmod(pair, n_groups)
        # It may be likeliest at one value only, and yet have a share in others.
        likeliest = np.take_along_axis(densities, states[:, None], 1)[:, 0]
        shares = np.exp(densities[:, state] - likeliest) * column.is_continuous
        holds[group] |= shares[groups == group].sum() > _NEARLY_ALL * shares.sum()
    return holds


def _dequantised(values: Array, is_on_grid: Array, seed: int) -> Array:
    """Each value moved at random within the interval that rounds to it, keeping its sign."""
    distinct = np.unique(values)
    gaps = np.diff(distinct)
    points = np.unique(values[is_on_grid])
    gaps = gaps[np.isin(distinct[:-1], points) | np.isin(distinct[1:], points)]
    step = np.median(gaps[gaps > _ROUNDING * gaps.max()])
    widths = np.minimum(step, values) if distinct[0] > 0 else step
    return values + widths * (np.random.default_rng(seed).random(len(values)) - 0.5)


def _indicators(outcomes: Array, is_seen: Array) -> Iterator[Array]:
    """0/1 columns whose Bernoulli emissions make a categorical distribution of the outcomes.

    Each asks of one outcome, and is NaN where an earlier one has settled the matter. Outcomes that
    columns have together come first, or a state could gain by standing for that coincidence.
    """
    is_joint = np.count_nonzero(outcomes, axis=1) > 1
    weights = np.sqrt(np.arange(outcomes.shape[1]) + np.pi)  # One number a row sorts far faster.
    patterns = np.unique(np.einsum("td,d->t", outcomes, weights), return_inverse=True)[1]
    is_open = is_seen.any(axis=1)
    for pattern in _commonest((patterns + 1) * is_joint, _LEAST_TIES):
        yield np.where(is_open, patterns + 1 == pattern, np.nan)
        is_open = is_open & (patterns + 1 != pattern)
    for codes, seen in zip(outcomes.T * is_open, is_seen.T & is_open, strict=True):
        for rank, code in enumerate(_commonest(codes, 1), 1):
            hits = codes > 0 if rank == _MOST_OUTCOMES else codes == code
            yield np.where(seen, hits, np.nan)
            seen = seen & ~hits


def _commonest(codes: Array, least: int) -> Array:
    """Of the positive codes that occur `least` times or more."""
    counts = np.bincount(codes)[1:]
    return 1 + np.argsort(-counts, kind="stable")[: min(sum(counts >= least), _MOST_OUTCOMES)]
