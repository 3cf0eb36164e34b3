"""Tied values and tiny states, on which a continuous family can gain any likelihood that it likes.

One principle deals with them: no model is credited with more precision than the data has.

- A rounded column gets a floor on its variances, so that no state gains by one grid point.
- A value at which a column saturates is spread out into the tail that it has cut off.
- Any other tied value is a discrete outcome, whose chance may differ by state. A state then gains
  from ties only as far as it predicts when they come.
- The rows that it takes to determine a tiny, narrow state are no evidence for that state.
"""

import itertools
import math
import weakref
from collections.abc import Iterator, Set
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np
from scipy.ndimage import uniform_filter1d

from fasthmm import _engine as engine
from fasthmm._data import Dataset, Schema
from fasthmm._engine import Statistics
from fasthmm._fit.em import em_step
from fasthmm._fit.search.assigned import (
    assigned_statistics,
    component_labels,
    densest_components,
    fitted_components,
    has_free_components,
    likeliest_states,
    log_densities,
    posteriors,
)
from fasthmm._model.emission import Emission
from fasthmm._model.history import list_histories
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array
from fasthmm.emissions.bernoulli import Bernoulli
from fasthmm.emissions.independent import Independent

LEAST_TIES = 5
_OUTCOME_COUNTS = "1.features"  # Among the statistics of `_WithOutcomes`.
_ROUNDING = 1.5e-8  # Of a column's range. Values that agree to half the digits are tied.
_NEARLY_ALL = 0.9  # Of a state's rows. A stray row may keep a collapsed state off its floor.
_MOST_OUTCOMES = 16  # In a column, where rarer ones share the last.
_THINNEST_EDGE = 10  # Times as sparse as the data behind it, and a tie lies apart from the data.
_OUT_OF_REACH = 30  # Times the range of the central values.
_SPARE_ROWS = 6  # A state is tiny if it has no more rows than this beyond those that determine it,
_NARROWER = 4  # and is so many times as narrow as the others.


class Column(NamedTuple):
    """The ties of one column. Group 0 holds the values that are not tied."""

    groups: Array  # Of each row.
    is_continuous: Array  # Of each row: neither missing nor with a probability of its own.
    is_outcome: Array  # Of each group: rounding cannot explain its size.
    is_remote: Array  # Of each group: it needs a state, lest it stretch another. So does a code.
    codes: Array  # The rows with a value that no state could reach, even if it comes only once.
    step: float  # Of the grid that the column is rounded to, or 0.


class Ties:
    """The ties of a sample, and what they do to the comparison of models."""

    def __init__(self, sample: Observations, model: Model, free: Set[str]) -> None:
        """Of `model`, only the family counts."""
        self.sample, self.model, self.free = sample, model, free
        self.have_mattered = False  # Whether a model has led by collapsing onto outcomes.
        self._audits: list[Audit] = []

    def of(self, sample: Observations) -> "Ties":
        """Those of another sample of the same data."""
        if sample is self.sample:
            return self
        ties = Ties(sample, self.model, self.free)
        ties.have_mattered = self.have_mattered
        return ties

    @cached_property
    def columns(self) -> dict[int, Column]:
        """Those that vary, and whose family has a density."""
        found: dict[int, Column | None] = {}
        data = self.sample.data
        for family, columns, _ in self.model.emission.column_groups(data):
            if (values := family.continuous(data.select_columns(columns))) is not None:
                found |= dict(zip(columns, map(_find_ties, values.T), strict=True))
        return {position: column for position, column in found.items() if column is not None}

    @cached_property
    def floors(self) -> Array:
        """For each column, the variance of a normal density that is one step wide at half height.

        That is the least at which it gains nothing to give two neighbouring points a state each.
        """
        floors = np.zeros(self.sample.data.n_columns)
        for position, column in self.columns.items():
            floors[position] = column.step**2 / (8 * math.log(2))
        return floors

    @cached_property
    def untied(self) -> "Untied":
        return Untied(self)

    def audit(self, model: Model) -> "Audit":
        found = next((each for each in self._audits if each.model is model), None)
        found = found or Audit(self, model)
        self._audits = [found, *(each for each in self._audits[:2] if each is not found)]
        return found

    def hold(self, model: Model) -> bool:
        """Whether a state of `model` has collapsed onto an outcome."""
        has_outcomes = any(column.is_outcome.any() for column in self.columns.values())
        return has_outcomes and self.audit(model).holds_outcome

    def overrules(self, rival: Model, favourite: Model, *, always_untied: bool = False) -> bool:
        """Whether `favourite` owes its higher likelihood to precision that the data lacks."""
        theirs = self.audit(favourite)
        if not (theirs.is_suspect or always_untied):
            return False
        ours, unit = self.audit(rival), self.sample.mean_weight

        def counted(gains: Array) -> Array:
            """A model gets no credit for rows that it has memorised, but a loss there is a loss.

            Nor does that come between two models that both give those rows a state.
            """
            rows = ~(ours.memorised | theirs.memorised)
            for sign, one, other in (1, ours, theirs), (-1, theirs, ours):
                own = one.memorised & ~other.memorised
                is_shared = one.has_spread and other.gathers(own)
                rows |= own & (is_shared or sign * gains[own].sum() < 0)
            return rows

        # Ties do not come between two models that give as many states to the same ones.
        is_level = ours.n_holding == theirs.n_holding and np.array_equal(ours.held, theirs.held)
        if is_level and (theirs.holds_outcome or not always_untied):
            gains = ours.by_row - theirs.by_row
            # Other states gain too by being spared those rows, so each has a price of one nat.
            price = unit * (theirs.memorised.sum() - ours.memorised.sum())
            return bool(gains[counted(gains)].sum() + price > 0)
        self.have_mattered = True
        gains = ours.untied_by_row - theirs.untied_by_row
        as_they_are, adjusted, of_outcomes = gains[:, counted(gains[1])]
        # Adjusting forgives a state that ties have distorted, so that gain must be beyond doubt.
        gain, doubt, distortion = adjusted.sum() - unit, _doubt(adjusted), -as_they_are.sum()
        if ours.n_holding >= theirs.n_holding:
            return bool(gain > (doubt if distortion > 0 else 0))
        # A state on ties must earn its place: it spares another that distortion, or predicts them.
        if distortion <= 0:
            return bool(gain > -doubt)
        is_predicted = -of_outcomes.sum() > unit + _doubt(of_outcomes)
        return bool(gain > min(distortion, doubt) and not is_predicted)


def _doubt(gains: Array) -> float:
    """Two standard errors of their sum (Vuong, 1989)."""
    return 2 * math.sqrt(gains.size * gains.var())


class Audit:
    """What one model owes to the ties of a sample, and to rows that it has merely memorised."""

    def __init__(self, ties: Ties, model: Model) -> None:
        # `ties` holds its audits, and a cycle would keep the data alive after the fit.
        self.ties, self.model = weakref.proxy(ties), model
        # The values that are outcomes, and onto which their state has collapsed.
        self.held = np.zeros(ties.sample.data.values.shape[::-1], bool)
        self.n_holding = 0  # Such states, counted in each column.
        self.memorised = np.zeros(ties.sample.n_rows, bool)
        self.has_spread = True  # In each state that has memorised rows.
        if ties.columns:
            for family, positions, _ in model.emission.column_groups(ties.sample.data):
                if not ties.columns.keys().isdisjoint(positions):
                    self._inspect(family.unimodal(), positions)
        self.holds_outcome = self.n_holding > 0
        for column in ties.columns.values():
            self.memorised[column.codes] = False
        self.is_suspect = self.holds_outcome or bool(self.memorised.any())

    @cached_property
    def posteriors(self) -> Array:
        return posteriors(self.model, self.ties.sample)

    @cached_property
    def by_row(self) -> Array:
        """The log-likelihood of each row, less the density where that reflects only a floor."""
        model, sample = self.model, self.ties.sample
        by_row = _predictions(model, sample)[1]
        if len(rows := np.flatnonzero(self.held[list(self.ties.columns)].all(axis=0))):
            densities = log_densities(model.emission, sample.data, model.n_states)[rows]
            by_row[rows] -= densities.max(axis=1) * sample.row_weights()[rows]
        return by_row

    @cached_property
    def untied_by_row(self) -> Array:
        return self.ties.untied.scores(self.model, self.posteriors)

    def gathers(self, rows: Array) -> bool:
        """Whether one state has nearly all of these rows, and mostly those."""
        own = self.posteriors[rows].sum(axis=0)
        return bool(
            ((own > _NEARLY_ALL * own.sum()) & (2 * own > self.posteriors.sum(axis=0))).any()
        )

    def _inspect(self, family: Emission, positions: list[int]) -> None:
        """The states of `family` are those of the model, or the components of its mixtures."""
        ties, on_floor = self.ties, family.collapsed()
        columns = {i: ties.columns[at] for i, at in enumerate(positions) if at in ties.columns}
        n_states, data = len(on_floor), ties.sample.data.select_columns(positions)
        n_parameters = sum(family.count_free(family.values().keys()).values()) / n_states
        n_needed = math.ceil(2 * n_parameters / len(positions))

        states = likeliest_states(self.model, ties.sample)
        if n_states > self.model.n_states:
            densities = log_densities(family, data, n_states)
            states = densest_components(densities, states, self.model.n_states)
        is_seen = np.logical_or.reduce([column.is_continuous for column in columns.values()])
        sizes = np.bincount(states, is_seen, n_states)
        is_tiny = (sizes > 0) & (sizes <= n_needed + _SPARE_ROWS)
        if is_tiny.any():
            densities = log_densities(family, data, n_states)[np.arange(len(states)), states]
            densities = np.where(is_seen, densities, 0.0)
            usual = np.bincount(states, densities, n_states) / np.maximum(sizes, 1)
            # A rare state that is about as wide as the others has gained nothing by its size.
            # Chance differences in width add up over the columns as their root.
            others = np.sort(usual[(sizes > 0) & ~is_tiny])
            ordinary = others[(len(others) - 1) // 2] if len(others) else -np.inf
            is_tiny &= usual > ordinary + math.sqrt(len(columns)) * math.log(_NARROWER)
            for state in np.flatnonzero(is_tiny):
                rows = np.flatnonzero((states == state) & is_seen)
                self.memorised[rows[np.argsort(-densities[rows])[:n_needed]]] = True

        floors = ties.floors[positions]
        is_floored = floors.any() and family.floored(floors, data) is not family
        for i, column in columns.items():
            is_collapsed = on_floor[:, i] & (not is_floored)
            if len(column.is_outcome) > 1:
                groups, shares = _commonest_by_state(column, states, n_states)
                is_harmless = is_floored and column.step > 0
                is_collapsed |= (shares > _NEARLY_ALL) & (
                    column.is_outcome[groups] | (not is_harmless)
                )
                if not column.is_outcome[1:].all():  # A grid's floor lets neighbours in as well.
                    is_collapsed |= on_floor[:, i] & column.is_outcome[groups]
                is_collapsed &= ~column.is_remote[groups]
                if (holds := is_collapsed & column.is_outcome[groups]).any():
                    self.n_holding += int(holds.sum())
                    self.held[positions[i]] = holds[states] & (column.groups == groups[states])
                is_collapsed &= ~column.is_outcome[groups]
            if is_collapsed.any():
                self.memorised |= is_collapsed[states]
                self.has_spread = False


class _WithOutcomes(Independent):
    """A family and any `Bernoulli` of its outcomes, also where rows depend on earlier states."""

    @property
    def n_state_lags(self) -> int:  # type: ignore[override]
        return max(part.n_state_lags for part in self.parts.values())

    @property
    def is_recordable(self) -> bool:  # type: ignore[override]
        return not self.n_state_lags and super().is_recordable

    def of_histories(self) -> Emission:
        family, *outcomes = self.parts.values()
        n_states = self._count_states()
        present = list_histories(n_states, self.n_state_lags)[:, -1]
        parts = family.of_histories(), *(each.take_states(present) for each in outcomes)
        return Independent(dict(zip(self.parts, parts, strict=True)))

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        if self.n_state_lags and (counts := sums.get(_OUTCOME_COUNTS)) is not None:
            by_state = counts.reshape(self._count_states(), -1, *counts.shape[1:]).sum(axis=1)
            sums = sums | {_OUTCOME_COUNTS: by_state}
        return super().m_step(sums, free)


class Untied:
    """The sample of `ties` and its models, with each outcome moved to 0/1 columns of its own."""

    def __init__(self, ties: Ties) -> None:
        data = ties.sample.data
        values, outcomes = data.values.astype(np.float64), np.zeros(data.values.shape, np.int64)
        for position, column in ties.columns.items():
            outcomes[:, position] = column.groups * column.is_outcome[column.groups]
        rng = np.random.default_rng(0)
        for family, positions, _ in ties.model.emission.column_groups(data):
            if outcomes[:, positions].any() and not family.circular:
                scaled = cast(Array, family.continuous(data.select_columns(positions)))
                for position, own in zip(positions, scaled.T, strict=True):
                    if outcomes[:, position].any():
                        step = ties.columns[position].step
                        _uncensor(values[:, position], own, outcomes[:, position], step, rng)
        self._tied, self._own_free = ties.sample, ties.free
        untied = np.where(outcomes > 0, np.nan, values)
        untied = np.column_stack([untied, *_indicators(outcomes, values == values)])
        self.sample = ties.sample.with_data(Dataset(untied, data.bounds, Schema(None, {})))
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
        return model._replace(emission=_WithOutcomes(parts))

    def scores(self, model: Model, shares: Array) -> Array:
        """The log-likelihood of each row under `model` as it is, once it has adjusted, and then
        that of the row's outcomes alone.

        `shares` are its posteriors on the data with ties.
        """
        n_states = model.n_states
        loosened = model
        if has_free_components(model.emission, self._own_free):
            # A component that has collapsed onto a saturated value would never reach its tail.
            labels = component_labels(model.emission, self._tied, shares.argmax(axis=1))
            bare = self.sample.with_data(self.sample.data.select_columns(list(self._keys[0])))
            loosened = model._replace(emission=fitted_components(model.emission, bare, labels))
        even = self.joined(loosened, np.full((n_states, len(self._keys[1])), 0.5))
        sums = assigned_statistics(even.emission, self.sample, shares, n_states)
        starts = [even._replace(emission=even.emission.m_step(sums, self.free))]
        refitted, chances = self.parted(starts[0])
        # Its states may tell when ties come, or just have had to take them.
        if chances is not None:
            starts.append(self.joined(refitted, np.tile(chances.mean(axis=0), (n_states, 1))))
        adjusted = [em_step(start, self.sample, self.free)[1] for start in starts]
        as_it_is = _predictions(self.joined(model, chances), self.sample)[1]
        tried = ((*_predictions(each, self.sample), each) for each in adjusted)
        log_states, by_row, best = max(tried, key=lambda each: each[1].sum())
        return np.array([as_it_is, by_row, self._of_outcomes(best, log_states)])

    def _of_outcomes(self, joined: Model, log_states: Array) -> Array:
        """The log-probability of each row's outcomes, given the earlier rows."""
        if (chances := self.parted(joined)[1]) is None:
            return np.zeros(len(log_states))
        data = self.sample.data.select_columns(list(self._keys[1]))
        densities = log_densities(Bernoulli(chances), data, len(chances))
        densities = densities.repeat(log_states.shape[1] // len(chances), axis=1)
        joint, total = np.logaddexp.reduce([log_states + densities, log_states], axis=2)
        return (joint - total) * self.sample.row_weights()


def _uncensor(
    values: Array, scaled: Array, outcomes: Array, step: float, rng: np.random.Generator
) -> None:
    """Replace an outcome that cuts a column's tail off, as saturation does, by a tail beyond it.

    It is no event of its own: it comes with the values next to it, in its column and in others.
    `scaled` holds the values or their logarithms. `values` and `outcomes` are changed in place.
    """
    is_logarithmic = not np.array_equal(values, scaled, equal_nan=True)
    distinct = np.unique(scaled[scaled == scaled])
    near = distinct[~_lie_apart(distinct)]
    others = scaled[(outcomes == 0) & (scaled >= near[0]) & (scaled <= near[-1])]
    for side, edge in (1, near[-1]), (-1, near[0]):
        outcome = outcomes[np.argmax(scaled == edge)]
        rows = np.flatnonzero(outcomes == outcome)
        depths = np.sort(abs(edge - others))[: len(rows)]
        if not outcome or len(depths) < LEAST_TIES:
            continue
        if (depths[LEAST_TIES - 1] - step) / LEAST_TIES < _THINNEST_EDGE * depths[-1] / len(depths):
            # Half of a normal distribution, with the density that the data has at the edge.
            n_nearest = max(len(depths) // 4, LEAST_TIES)
            reach = len(rows) * depths[n_nearest - 1] / n_nearest
            tail = side * abs(rng.normal(0, math.sqrt(2 / math.pi) * reach, len(rows)))
            values[rows] = values[rows] * np.exp(tail) if is_logarithmic else values[rows] + tail
            outcomes[rows] = 0


def _predictions(model: Model, sample: Observations) -> tuple[Array, Array]:
    """Given the earlier rows: the log-weights of each row's states, and its log-likelihood."""
    problem = sample.problem(model)
    predictions = np.empty((sample.n_rows, len(problem.start))), np.empty((sample.n_rows, 1))
    engine.filter_states(problem, None, predictions)
    return predictions[0], predictions[1][:, 0] * sample.row_weights()


def _find_ties(values: Array) -> Column | None:
    """None if there is one value at most."""
    seen = values == values
    ordered = np.sort(values[seen])
    if not len(ordered):
        return None
    tail, n_repeats = len(ordered) // 20, LEAST_TIES - 1
    # One value, give or take its last digits, may fill all the central rows.
    unique = np.append(ordered[0], ordered[1:][ordered[1:] > ordered[:-1]])
    n_outer, width = (len(unique) + 16) // 20, ordered[-1 - tail] - ordered[tail]
    extent = max(width, unique[-1 - n_outer] - unique[n_outer])
    tolerance = _ROUNDING * extent
    if ordered[-1] - ordered[0] <= tolerance:
        return None
    codes = np.flatnonzero(abs(values - ordered[len(ordered) // 2]) > _OUT_OF_REACH * extent)
    if not (ordered[n_repeats:] - ordered[:-n_repeats] <= tolerance).any():
        never = np.zeros(1, bool)
        return Column(np.zeros(len(values), np.int64), seen, never, never, codes, 0.0)
    firsts = np.flatnonzero(np.diff(ordered, prepend=-np.inf) > tolerance)
    distinct, repeats = ordered[firsts], np.diff(firsts, append=len(ordered)) - 1.0
    is_tied, is_remote, gaps = repeats >= n_repeats, _lie_apart(distinct), np.diff(distinct)
    is_outcome, is_near = _are_in_excess(repeats * ~is_remote), is_tied & ~is_remote
    step = float(gaps.min(initial=np.inf, where=is_near[1:] & is_near[:-1]))
    if not len(gaps) or step > np.median(gaps) + tolerance:
        step = 0.0
    else:  # A flag is no grid.
        is_outcome &= width > _MOST_OUTCOMES * step
        is_outcome |= _are_spikes(repeats * ~is_remote) | (len(distinct) == 2)
    groups = (is_tied.cumsum() * is_tied)[distinct.searchsorted(values, "right") - 1] * seen
    is_outcome, is_remote = (np.append(False, each[is_tied]) for each in (is_outcome, is_remote))
    return Column(groups, seen, is_outcome, is_remote, codes, step)


def _are_in_excess(repeats: Array) -> Array:
    """Which distinct values recur far more often than their neighbours, as rounding has them do."""
    size, padded = _MOST_OUTCOMES + 1, np.pad(repeats, 1)
    nearby = (size * uniform_filter1d(repeats, size, mode="constant") - repeats) / (size - 1)
    usual = np.maximum(nearby, np.maximum(padded[:-2], padded[2:]))
    return repeats > 4 * usual + LEAST_TIES - 1.5


def _are_spikes(repeats: Array) -> Array:
    """Which points of a grid tower over level ground. A narrow state would raise its neighbours."""
    padded = np.pad(repeats, 2)
    left, right = padded[1:-3], padded[3:-1]
    is_level = (left <= 2 * padded[:-4]) & (right <= 2 * padded[4:]) & (left + right > 0)
    # Twice as high beyond doubt: the root of a count has a standard error of 1/2.
    return is_level & (np.sqrt(repeats) > np.sqrt(2 * np.maximum(left, right)) + 2)


def _lie_apart(distinct: Array) -> Array:
    """Which sorted values a gap of twice their interquartile range parts from their median."""
    quarter = len(distinct) // 4
    is_wide = np.diff(distinct, prepend=distinct[0]) > 2 * (
        distinct[-1 - quarter] - distinct[quarter]
    )
    clusters = is_wide.cumsum()
    is_small = np.bincount(clusters)[clusters] < LEAST_TIES  # Or it is a state like any other.
    return is_small & (clusters != clusters[len(distinct) // 2])


def _commonest_by_state(column: Column, states: Array, n_states: int) -> tuple[Array, Array]:
    """Each state's commonest group of ties, or 0, and that group's share of the state's rows."""
    n_groups, tied = len(column.is_outcome), column.groups > 0
    pairs, counts = np.unique(states[tied] * n_groups + column.groups[tied], return_counts=True)
    order = np.lexsort((-counts, pairs // n_groups))
    owners, firsts = np.unique(pairs[order] // n_groups, return_index=True)
    groups, sizes = np.zeros((2, n_states), np.int64)
    groups[owners], sizes[owners] = pairs[order[firsts]] % n_groups, counts[order[firsts]]
    return groups, sizes / np.maximum(np.bincount(states, column.is_continuous, n_states), 1)


def _indicators(outcomes: Array, is_seen: Array) -> Iterator[Array]:
    """0/1 columns whose Bernoulli emissions make a categorical distribution of the outcomes.

    Each asks of one outcome, and is NaN where an earlier one has settled the matter. Outcomes that
    columns have together come first, or a state could gain by standing for that coincidence.
    """
    is_joint = np.count_nonzero(outcomes, axis=1) > 1
    weights = np.sqrt(np.arange(outcomes.shape[1]) + np.pi)  # One number a row sorts far faster.
    patterns = np.unique(np.einsum("td,d->t", outcomes, weights), return_inverse=True)[1]
    is_open = is_seen.any(axis=1)
    for pattern in _commonest((patterns + 1) * is_joint, LEAST_TIES):
        example = outcomes[np.argmax(patterns + 1 == pattern)]
        hits = is_open & ((outcomes == example) | ~is_seen).all(axis=1) & outcomes.any(axis=1)
        if hits.any():  # A row with gaps belongs to the commonest pattern that it fits.
            yield np.where(is_open, hits, np.nan)
            is_open = is_open & ~hits
    for codes, seen in zip(outcomes.T * is_open, is_seen.T & is_open, strict=True):
        for rank, code in enumerate(_commonest(codes, 1), 1):
            hits = codes > 0 if rank == _MOST_OUTCOMES else codes == code
            yield np.where(seen, hits, np.nan)
            seen = seen & ~hits


def _commonest(codes: Array, least: int) -> Array:
    """Of the positive codes that occur `least` times or more."""
    counts = np.bincount(codes)[1:]
    return 1 + np.argsort(-counts, kind="stable")[: min(sum(counts >= least), _MOST_OUTCOMES)]
