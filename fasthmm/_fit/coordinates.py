"""The free parameters of a model, or of one part, as a vector; and curvature by differences.

Fixed values, ties, sums to one and symmetry are all linear in the parameters. So the coordinates
are the changes of some entries, which the others follow, and no domain needs a map of its own.
"""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fasthmm._data import checks
from fasthmm._engine.cores import thread_pools
from fasthmm._fit.blending import entries
from fasthmm._fit.vector import Layout
from fasthmm._model.part import Parameter
from fasthmm._typing import Array

HELD = -1  # In place of an entry's group.
# A function's value and gradient, at a point in the coordinates.
Evaluate = Callable[[Array], tuple[float, Array]]

_EFFECT, _LATITUDE = 1e-5, 30.0  # A difference step in standard errors, and how far off it may be.
_SHARE_OF_ROOM = 1e-4  # The most that a difference step takes of the way to a bound.
_MOST_TRIALS = 8
_UNTHREADED = 24  # LAPACK takes one thread for smaller matrices.


def own_groups(parameter: Parameter, value: Any) -> Array:
    """A number for each stored entry, which it shares only with its mirror in a covariance."""
    groups = np.arange(value.size)
    if parameter.domain != "covariance":
        return groups
    groups = groups.reshape(value.shape)
    return np.minimum(groups, groups.swapaxes(-1, -2)).ravel()


def row_offsets(value: Any) -> Array:
    """Where each distribution begins among the stored entries, and where the last one ends."""
    if checks.is_sparse(value):
        return value.indptr.astype(np.int64)
    return np.arange(0, value.size + 1, value.shape[-1])


def row_numbers(value: Any) -> Array:
    offsets = row_offsets(value)
    return np.arange(len(offsets) - 1).repeat(np.diff(offsets))


class Coordinates:
    """Changes of `holder`, a model or a part, that keep its constraints.

    `groups` has the parameters that may change. Their stored entries move together where they
    have the same number, and not at all where that is `HELD`.

    Attributes
    ----------
    origin : All entries of all parameters, as `layout` has them.
    leads : For each coordinate, the entry whose change it is.
    moved, by, rates : Triples of an entry, a coordinate, and the rate at which the entry follows.
    room : How far each entry lies from the bounds of its domain.
    """

    def __init__(self, holder: Any, groups: Mapping[str, Array]) -> None:
        self.holder, self.layout, values = holder, Layout(holder), holder.values()
        self.origin = self.flat(values)
        self.domains = np.empty(self.layout.size, "U12")
        pieces, self.size = [(np.empty(0, np.int64),) * 4], 0
        for name, _, domain, _ in self.layout.parameters:
            place = self.layout.places[name]
            self.domains[place] = domain
            if name in groups:
                leads, moved, by, rates = basis(groups[name], values[name], domain)
                pieces.append((place.start + leads, place.start + moved, self.size + by, rates))
                self.size += len(leads)
        self.leads, self.moved, self.by, self.rates = map(np.concatenate, zip(*pieces, strict=True))
        self.room = self.room_at(self.origin)

    def flat(self, arrays: Mapping[str, Any]) -> Array:
        """Arrays by parameter, as one vector of entries."""
        return np.concatenate([np.ravel(entries(arrays[name])) for name in self.layout.places])

    def change(self, point: Array) -> Array:
        """Of all entries."""
        return np.bincount(self.moved, self.rates * point[self.by], self.layout.size)

    def changes(self, points: Array) -> Array:
        """`change` of each column."""
        changes = np.zeros((self.layout.size, points.shape[1]))
        np.add.at(changes, self.moved, self.rates[:, None] * points[self.by])
        return changes

    def at(self, point: Array) -> Any:
        return self.layout.read(self.origin + self.change(point), self.holder)

    def slope(self, gradient: Mapping[str, Array]) -> Array:
        """The gradient in the coordinates, from that of `q_function`."""
        return np.bincount(self.by, self.rates * self.flat(gradient)[self.moved], self.size)

    def room_at(self, vector: Array) -> Array:
        room = np.full(len(vector), np.inf)
        for parameter in self.layout.parameters:
            value = vector[place := self.layout.places[parameter.name]]
            if parameter.domain == "probability":
                room[place] = np.minimum(value, 1 - value)
            elif parameter.domain == "covariance":
                matrices = value.reshape(self.holder.values()[parameter.name].shape)
                deviations = np.sqrt(matrices.diagonal(0, -2, -1))
                units = deviations[..., None] * deviations[..., None, :]
                least = eigen(matrices / units)[0][..., :1, None]
                room[place] = (units * np.maximum(least, 0)).ravel()
            elif parameter.domain not in ("real", "angle"):
                room[place] = value
        return room

    def reaches(self) -> Array:
        """How far each coordinate can move by itself, either way, within the domains."""
        reaches = np.full(self.size, np.inf)
        np.minimum.at(reaches, self.by, self.room[self.moved] / abs(self.rates))
        return reaches

    def curvature(
        self, evaluate: Evaluate, value: float, slope: Array, chosen: Array, n_rows: float
    ) -> Array:
        """Minus the Hessian at the origin, among the `chosen` coordinates, and zero elsewhere.

        Each column is a difference of gradients. The step is first guessed from the entry's size,
        and taken again if the function shows that it was far too long or too short.
        """
        columns, reaches = np.zeros((self.size, self.size)), self.reaches().tolist()
        for i in np.flatnonzero(chosen).tolist():
            entry, longest = self.origin.item(self.leads[i]), _SHARE_OF_ROOM * reaches[i]
            size = reaches[i] if longest < math.inf else abs(entry) or 1.0
            step, point = 10 * _EFFECT * size / math.sqrt(max(n_rows, 1)), np.zeros(self.size)
            for _ in range(_MOST_TRIALS):
                point[i] = step = max((entry + min(step, longest)) - entry, math.ulp(entry))
                new_value, new_slope = evaluate(point)
                columns[i] = (slope - new_slope) / step
                effect = step * math.sqrt(abs(columns[i, i]))
                if not (bend := abs(new_value - value - step * slope[i])) < 1 + 1e-9 * abs(value):
                    effect = math.sqrt(bend)  # So far out, a gradient may have vanished.
                factor = _EFFECT / min(max(effect, 1e-10), 1e3) if effect == effect else 1e-4
                if factor > 1 / _LATITUDE and (factor < _LATITUDE or 2 * step > longest):
                    break
                step *= factor
        return np.where(chosen[:, None] & chosen, (columns + columns.T) / 2, 0.0)


def basis(groups: Array, value: Any, domain: str) -> tuple[Array, Array, Array, Array]:
    """The entries that lead, and triples: an entry, a coordinate, and the rate at which it follows.

    In a distribution the largest entry makes up the sum, so that those near zero lead.
    """
    moved = np.flatnonzero(groups != HELD)
    _, firsts, by = np.unique(groups[moved], return_index=True, return_inverse=True)
    leads = moved[firsts]
    if domain != "simplex" or not len(moved):
        return leads, moved, by, np.ones(len(moved))
    rows, order = row_numbers(value)[moved], np.argsort(-np.ravel(entries(value))[leads])
    followers, leaders, rates = _balance(rows, by, order)
    is_lead = np.ones(len(leads), bool)
    is_lead[followers] = False
    numbers, own = is_lead.cumsum() - 1, is_lead[by]
    # Each rate between groups holds for every member of the group that follows.
    members, sizes = moved[np.argsort(by, kind="stable")], np.bincount(by)
    counts, real = sizes[followers], rates != 0
    counts *= real
    ranks = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    following = members[(sizes.cumsum() - sizes)[followers].repeat(counts) + ranks]
    return (
        leads[is_lead],
        np.append(moved[own], following),
        numbers[np.append(by[own], leaders.repeat(counts))],
        np.append(np.ones(own.sum()), rates.repeat(counts)),
    )


def _balance(rows: Array, groups: Array, order: Array) -> tuple[Array, Array, Array]:
    """Triples of a group that follows, one that leads, and the rate that keeps the rows' sums.

    The groups that come first in `order` follow. Each of them has at least a triple of rate zero.
    """
    n_groups, n_rows = len(order), rows[-1] + 1
    pairs, counts = np.unique(rows * n_groups + groups, return_counts=True)
    rows, groups = np.divmod(pairs, n_groups)
    ranks, first = np.argsort(order), np.full(n_rows, n_groups)
    np.minimum.at(first, rows, ranks[groups])
    pivots = order[first[rows]]
    of_pivot = np.zeros(n_rows)
    of_pivot[rows[groups == pivots]] = counts[groups == pivots]
    rates = np.where(groups == pivots, 0.0, -counts / of_pivot[rows])
    # That is all, if any two rows either share no group or say the same.
    _, one, same, n_seen = np.unique(groups, True, True, True)
    agree = (pivots == pivots[one][same]) & (rates == rates[one][same])
    if (agree & (n_seen[groups] == n_seen[pivots])).all():
        return pivots[one], groups[one], rates[one]
    checks.require_room(n_rows * n_groups, "ties between distributions", "Tie whole states.")
    table, row_of = np.zeros((n_rows, n_groups)), {}
    table[rows, groups] = counts
    unused = np.ones(n_rows)
    for group in order.tolist():  # Gauss-Jordan elimination.
        row = int((abs(table[:, group]) * unused).argmax())
        if abs(table[row, group]) * unused[row] > 1e-9:
            unit = table[row] / table[row, group]
            table -= table[:, group, None] * unit
            table[row], unused[row], row_of[group] = unit, 0.0, row
    followers, table = np.array(list(row_of)), table[list(row_of.values())]
    at, leaders = np.nonzero(abs(table) > 1e-9)
    return followers[at], leaders, np.where(leaders == followers[at], 0.0, -table[at, leaders])


def eigen(matrices: Array) -> tuple[Array, Array]:
    """`np.linalg.eigh`, with the same bits for any number of threads."""
    if matrices.shape[-1] < _UNTHREADED:
        return np.linalg.eigh(matrices)
    with thread_pools(len(sys.modules)).limit(limits=1, user_api="blas"):
        return np.linalg.eigh(matrices)


def product(left: Array, right: Array) -> Array:
    """`left @ right` for a matrix on the left, without BLAS."""
    return np.einsum("ij,j...->i...", left, right)
