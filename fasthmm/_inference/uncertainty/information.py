"""The observed information, what it says about the estimate, and the robust sandwich around it.

By Fisher's identity one E-step gives the exact gradient of the log-likelihood. The information is
a table of differences of such gradients.
"""

import itertools
import math
from collections.abc import Mapping, Set

import numpy as np

from fasthmm._fit.coordinates import Coordinates, eigen, product
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._model.part import CLOSED_DOMAINS
from fasthmm._typing import Array

MOST_PARAMETERS = 3000
_NO_EVENTS, _RARE = 1e-4, 0.01  # An expected count, and a probability.
# In standard errors: a distance that changes no error in 10,000 rows, and one that is too far.
_NEAR, _FAR = 0.03, 0.5
# Eigenvalues of the information with a unit diagonal: one that needs a second look, the least that
# a Newton step trusts, and one that is lost in rounding.
_WEAK, _DAMPING, _FLAT = 0.01, 1e-3, 1e-9
_SECOND_STEPS = 1e-4 / 3.0 ** np.arange(5)  # Unlike, so that no error of differencing repeats.
INVOLVED = 1e-3  # The share of a flat direction in an entry that is not identified.
_MANY_SEQUENCES, _MOST_CLUSTERS, _BURN_IN = 30, 2000, 500


class Information:
    """The curvature of the log-likelihood around `model`, with any prior's.

    Attributes
    ----------
    free : The coordinates that are not on the boundary.
    root : In the coordinates, R such that the inverse of the information is R Rᵀ.
    axes, flat : The information's principal directions as columns, and those without curvature.
    moving, unidentified : The entries that change along any of the first, and of the second.
    off : The entries that would have to move far to reach a maximum.
    """

    def __init__(
        self,
        model: Model,
        source: Observations,
        groups: Mapping[str, Array],
        free: Set[str],
        unbounded: Mapping[str, Array],
    ) -> None:
        self.model, self.source = model, source
        holder = model._replace(emission=model.emission.for_gradient())
        self.coordinates = coordinates = Coordinates(holder, groups)
        if coordinates.size > MOST_PARAMETERS:
            raise ValueError(
                f"uncertainty takes up to {MOST_PARAMETERS:,} free parameters, but the model has "
                f"{coordinates.size:,}. Hold some of them with params or fixed"
            )
        leads, sums = coordinates.leads, source.expect(holder)
        self._room, self._domains = coordinates.room[leads], coordinates.domains[leads]
        gradient = holder.q_function(sums)[1]
        self._point, self._slope = np.zeros(coordinates.size), coordinates.slope(gradient)
        self.free = ~self._plainly_on_boundary(gradient, unbounded)
        matrix = coordinates.curvature(
            self._evaluate, sums.log_likelihood, self._slope, self.free, source.n_rows
        )
        bends = abs(matrix.diagonal())
        self.free &= ~self._at_a_limit(matrix.diagonal(), free)
        with np.errstate(divide="ignore"):
            units = np.minimum(bends**-0.5, 10 * coordinates.reaches())
        self._units = np.where(units < np.inf, units, 1.0)
        self._settle_boundary(matrix)
        self._conclude(self._refine())

    def _evaluate(self, point: Array) -> tuple[float, Array]:
        model = self.coordinates.at(point)
        try:
            sums = self.source.expect(model)
        except ValueError:  # A step has left what the family or the data allow.
            return math.nan, np.zeros(len(point))
        return sums.log_likelihood, self.coordinates.slope(model.q_function(sums)[1])

    def _plainly_on_boundary(
        self, gradient: Mapping[str, Array], masks: Mapping[str, Array]
    ) -> Array:
        coordinates, room = self.coordinates, self._room
        events = abs(coordinates.flat(gradient) * coordinates.origin)[coordinates.leads]
        is_unseen = (self._domains == "simplex") & (events < _NO_EVENTS) & (room < _RARE)
        unbounded = np.zeros(coordinates.layout.size, bool)
        for name, mask in masks.items():
            unbounded[coordinates.layout.places[name]] = mask.ravel()
        is_rounded = (room < 1e-12) & (self._domains == "probability")
        return is_unseen | is_rounded | (room < 1e-290) | unbounded[coordinates.leads]

    def _at_a_limit(self, curvatures: Array, free: Set[str]) -> Array:
        """Those that the data cannot tell from a bound, and those that a family's floor holds."""
        coordinates, domains, bends = self.coordinates, self._domains, abs(curvatures)
        is_small = np.where(domains == "non-negative", True, self._room < _RARE)
        room = np.where(self._room < np.inf, self._room, 0.0)
        is_lost = (
            np.isin(domains, CLOSED_DOMAINS) & is_small & (np.sqrt(bends) * room < _NO_EVENTS**0.5)
        )
        is_lost |= (domains == "positive") & (np.sqrt(bends) * room < 0.1)  # Zero or infinity.
        is_pushed = (domains == "positive") | (domains == "covariance")
        is_pushed &= self.free & (abs(self._slope) > _NEAR * np.sqrt(bends))
        if is_pushed.any():  # Where the gradient pushes and the M-step stays, there is a floor.
            keeps_rows = self.model.constraints is not None
            model = self.model._replace(emission=self.model.emission.keeping_rows(keeps_rows))
            stepped = model.m_step(self.source.expect(model), free)
            moves = (coordinates.flat(stepped.values()) - coordinates.origin)[coordinates.leads]
            is_pushed &= abs(moves) * bends <= 1e-6 * abs(self._slope)
        # Where the likelihood soars below the floor, a state has collapsed onto a few values.
        collapsed = coordinates.leads[is_pushed & (self._slope < 0) & (curvatures < 0)]
        return is_lost | is_pushed | (self._beside(collapsed) if len(collapsed) else False)

    def _beside(self, entries: Array) -> Array:
        """The coordinates that describe the same state and column as one of these `entries`."""
        coordinates, values = self.coordinates, self.model.values()
        marked, beside = np.zeros((2, coordinates.layout.size), bool)
        marked[entries], places = True, coordinates.layout.places
        for one, other in itertools.product(self.model.emission.parameters(), repeat=2):
            if one.name.rpartition(".")[0] == other.name.rpartition(".")[0]:
                mask, shape = marked[places[one.name]], values[other.name].shape
                if values[one.name].shape != shape and one.state_axes == other.state_axes == (0,):
                    mask = mask.reshape(shape[0], -1).any(axis=1).repeat(math.prod(shape[1:]))
                beside[places[other.name]] |= mask if mask.size == math.prod(shape) else mask.any()
        return np.bincount(coordinates.by, beside[coordinates.moved], coordinates.size) > 0

    def _settle_boundary(self, matrix: Array) -> None:
        """Hold the entries that Newton's method takes to a bound nearby. EM only creeps there."""
        entries = self.coordinates.origin[self.coordinates.leads]
        towards = np.where((self._domains == "probability") & (entries > 0.5), 1.0, -1.0)
        may_hold = np.isin(self._domains, CLOSED_DOMAINS) & (self._room < _FAR * self._units)
        while True:
            units = self._units[self.free]
            self._bends, axes = eigen(matrix[np.ix_(self.free, self.free)] * units * units[:, None])
            self.axes = np.zeros((len(matrix), len(units)))
            self.axes[self.free] = units[:, None] * axes
            candidates = np.flatnonzero(may_hold & self.free)
            shares = (towards * self._newton_step())[candidates] / self._room[candidates]
            if not (shares >= 1).any():
                return
            held = candidates[shares.argmax()]
            self.free[held], self._point[held] = False, 0.999 * towards[held] * self._room[held]
            self._slope = self._slope - matrix[held] * self._point[held]

    def _along_axes(self, slope: Array) -> Array:
        return product(self.axes.T, slope)

    def _newton_step(self) -> Array:
        return product(self.axes, self._along_axes(self._slope) / (abs(self._bends) + _DAMPING))

    def _distance(self, slope: Array) -> float:
        """Roughly how many standard errors away the maximum is."""
        return math.sqrt((self._along_axes(slope) ** 2 / (abs(self._bends) + _DAMPING)).sum())

    def _reach(self, direction: Array) -> float:
        """How many times `direction` fits between the latest point and the nearest bound."""
        coordinates = self.coordinates
        room = coordinates.room_at(coordinates.origin + coordinates.change(self._point))
        change = abs(coordinates.change(direction))
        return float((room[change > 0] / change[change > 0]).min(initial=np.inf))

    def _refine(self) -> Array:
        """Which axes are flat.

        Beside a ridge there is some curvature along it, and differences add more. Neither comes
        out the same twice as Newton's method closes in, which true curvature does.
        """
        is_flat = np.zeros(len(self._bends), bool)
        # The curvature changes less over a standard error, the more rows there are.
        near = min(_NEAR * math.sqrt(self.source.n_rows) / 100, _FAR / 2)
        is_near = self._distance(self._slope) < near
        has_moved = abs(self._point) > _NEAR * self._units
        if is_near and not has_moved.any() and (self._bends > _WEAK).all():
            return is_flat
        if self._point.any():
            self._slope = self._evaluate(self._point)[1]
        for length in _SECOND_STEPS:
            if self._distance(self._slope) > 4 * _FAR * math.sqrt(len(is_flat)):
                return np.zeros(len(is_flat), bool)
            self._climb()
            columns = np.empty((len(is_flat),) * 2)
            for column, axis in zip(columns, self.axes.T, strict=True):
                step = min(length, length * 10 * self._reach(axis))
                change = self._slope - self._evaluate(self._point + step * axis)[1]
                column[:] = self._along_axes(change) / step
            bends, turn = eigen((columns + columns.T) / 2)
            expected = product(turn.T**2, self._bends)
            self._bends, self.axes = bends, product(self.axes, turn)
            is_flat = (abs(bends - expected) > 0.2 * abs(bends)) | (abs(bends) < _FLAT)
            if (abs(bends[is_flat]) < _FLAT).all():
                break
        return is_flat

    def _climb(self) -> None:
        step = self._newton_step()
        step *= min(1.0, 0.9 * self._reach(step))
        for _ in range(4):
            value, slope = self._evaluate(self._point + step)
            if value == value and self._distance(slope) < self._distance(self._slope):
                self._point, self._slope = self._point + step, slope
                return
            step /= 2

    def _conclude(self, is_flat: Array) -> None:
        coordinates, bends = self.coordinates, np.maximum(abs(self._bends), _FLAT)
        self.root = self.axes[:, ~is_flat] / np.sqrt(bends[~is_flat])
        self.flat = self.axes[:, is_flat]
        by_entry = coordinates.changes(self.axes)
        sizes = lengths(by_entry)
        self.moving = sizes > 0
        self.unidentified = lengths(by_entry[:, is_flat]) > INVOLVED * sizes
        errors = lengths(by_entry[:, ~is_flat] / np.sqrt(bends[~is_flat]))
        rest = product(self.root, product(self.root.T, self._slope))
        way = abs(coordinates.change(self._point * self.free + rest))
        self.off = self.moving & ~self.unidentified & (way > _FAR * errors)
        if (rises := ~is_flat & (self._bends < 0)).any():
            shares = lengths(by_entry[:, rises]) / np.where(self.moving, sizes, 1.0)
            self.off |= shares > shares.max() / 3

    def robust_root(self) -> Array:
        """As `root`, for the sandwich H⁻¹ J H⁻¹, where J is the covariance of the score."""
        scores = product(self._cluster_scores(), self.root)
        if (n_clusters := len(scores)) < _MANY_SEQUENCES // 3:
            raise ValueError(f"the data is too short for a sandwich: it makes {n_clusters} blocks")
        scores -= scores.mean(axis=0)
        spread = product(scores.T, scores) * n_clusters / (n_clusters - 1)
        variances, axes = eigen(spread)
        # A state that only one cluster visits has a score of zero there, and no visible spread.
        along = product(scores, axes) ** 2
        is_unseen = along.sum(axis=0) ** 2 <= 3 * (along**2).sum(axis=0)
        variances = np.where(is_unseen | (variances < 1e-3), np.maximum(variances, 1), variances)
        return product(self.root, axes * np.sqrt(variances))

    def _cluster_scores(self) -> Array:
        """The score of each sequence or, if they are few, of each block given the rows before."""
        source, bounds, n_lags = self.source, self.source.data.bounds, self.model.emission.n_lags
        one = source.take_ranges(bounds[:1], bounds[:1] + n_lags + 1)
        two = source.take_ranges(bounds[[0, 0]], bounds[[0, 0]] + n_lags + 1)
        of_prior = 2 * self._score(one) - self._score(two)
        if (n_sequences := source.data.n_sequences) >= _MANY_SEQUENCES:
            n_clusters = min(n_sequences, _MOST_CLUSTERS)
            pieces = (
                source.take_ranges(bounds[:-1][first::n_clusters], bounds[1:][first::n_clusters])
                for first in range(n_clusters)
            )
            return np.array([self._score(piece) - of_prior for piece in pieces])
        length = max(round(source.n_rows ** (1 / 3)), source.n_rows // _MOST_CLUSTERS, n_lags + 1)
        starts, stops = source.cut(length)
        firsts = bounds[bounds.searchsorted(starts, "right") - 1]
        scores = []
        for first, start, stop in zip(firsts, starts, stops, strict=True):
            begin = np.array([max(first, start - _BURN_IN - n_lags)])
            score = self._score(source.take_ranges(begin, np.array([stop])), begin[0] == first)
            if start > first:
                past = source.take_ranges(begin, np.array([start]))
                scores.append(score - self._score(past, begin[0] == first))
            else:
                scores.append(score - of_prior)
        return np.array(scores)

    def _score(self, piece: Observations, has_start: bool = True) -> Array:
        model = self.coordinates.holder
        sums = piece.expect(model)
        sums = sums if has_start else sums._replace(starts=np.zeros(model.n_states))
        return self.coordinates.slope(model.q_function(sums)[1])


def lengths(rows: Array) -> Array:
    """Euclidean, without overflow in any units."""
    return np.hypot.reduce(rows, axis=1, initial=0.0)
