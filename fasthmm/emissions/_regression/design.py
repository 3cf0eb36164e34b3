"""A regression's covariates, and the second-order expansion that its M-step works on.

Sums are taken over regressors: 1, and the covariates centred and whitened. No unit or offset of a
covariate then costs digits, and those that are constant or collinear have dropped out.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine import Window
from fasthmm._engine.workspace import Workspace
from fasthmm._model.basis import Basis
from fasthmm._simd import recordable
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import LANES, load, maximum, minimum, splat, store
from fasthmm._typing import Array
from fasthmm.emissions._by_column import LEAST_WEIGHT
from fasthmm.emissions._keys import remembered

_COLLINEAR = 1e-12  # A share of variance below this is taken for rounding.
_TILE_FLOATS = 2**19


class Regressors(NamedTuple):
    """Those after the first are `whitener @ (x - centres)`, and no longer than 1."""

    centres: Array  # (C,)
    whitener: Array  # (rank, C)
    loadings: Array  # (1 + C, 1 + rank). It takes the regressors back to (1, x).

    @classmethod
    def of(cls, basis: Basis) -> Self:
        kept, radius = basis.varying, basis.radius or 1.0
        whitener = np.ascontiguousarray(basis.whiten.T[kept] / radius)
        loadings = np.zeros((1 + len(basis.centre), 1 + len(whitener)))
        loadings[0, 0], loadings[1:, 0] = 1.0, basis.centre
        loadings[1:, 1:] = basis.restore[:, kept] * radius
        return cls(basis.centre, whitener, loadings)


class Design:
    """The rows of `data`, and of `table`: its `n_slopes` covariates, and then any offset."""

    def __init__(self, data: Dataset, table: Array, n_slopes: int, key: Any) -> None:
        self.data, self.table, self.n_slopes, self._key = data, table, n_slopes, key

    @property
    def basis(self) -> Regressors:
        return remembered(self.data, ("basis", self._key), self._find_basis)

    def _find_basis(self) -> Regressors:
        x = self.table[:, : self.n_slopes]
        if self.data.has_missing:  # A covariate tells nothing where no value is seen.
            seen = np.concatenate([(block == block).any(axis=1) for block in self.data.blocks()])
            x = x[seen] if seen.any() else x[:1]
        return Regressors.of(Basis.of(x))

    def regressors(self, rows: slice) -> Array:
        centres, whitener, _ = self.basis
        white = np.einsum("ic,tc->ti", whitener, self.table[rows, : self.n_slopes] - centres)
        return np.column_stack([np.ones(len(white)), white])

    @property
    def n_products(self) -> int:
        return (self.n_slopes + 1) * (self.n_slopes + 2) // 2


def tiles(window: Window, begin: int, end: int, width: int) -> Iterator[tuple[slice, Window]]:
    """Runs of the steps `begin` to `end`, each as a window whose buffers the next one reuses.

    A regression takes `width` floats of scratch memory a row, which would not stay in the cache.
    """
    n_tiles = -(-(end - begin) // max(_TILE_FLOATS // (width * LANES), 8))
    with Workspace.borrow() as workspace:
        for tile in range(n_tiles):
            first, last = (begin + (end - begin) * each // n_tiles for each in (tile, tile + 1))
            window.poll()
            workspace.rewind()
            own = Window(window.bounds, window.cuts, last - first, 0, 0, workspace, window.poll)
            yield slice(first, last), own


def predict(window: Window, x: Array, coefficients: Array) -> Array:
    """The linear predictors as `[step, state · D + column, lane]`, from a window of a `table`."""
    by_pair = coefficients.reshape(-1, coefficients.shape[2])
    _predict(x, by_pair, out := window.buffer(len(by_pair)))
    return out


@kernel
def _predict(x: Array, coefficients: Array, out: Array) -> None:
    n_slopes = coefficients.shape[1] - 1
    for t in range(len(out)):
        offset = load(x, t, n_slopes) if x.shape[1] > n_slopes else splat(0.0)
        for pair in range(len(coefficients)):
            value = offset + load(coefficients, pair, 0)
            for c in range(n_slopes):
                value += load(x, t, c) * load(coefficients, pair, c + 1)
            store(out, value, t, pair)


class Change(NamedTuple):
    """Coefficients as seen from an `Expansion`. Each array has a row for each state and column."""

    steps: Array  # δ, on the regressors.
    slopes: Array  # The gradient of `gains` by δ.
    gains: Array  # What the log-likelihood is sure to gain.


class Expansion:
    """The gradient g and information H of each state and column, at the `coefficients`.

    A step δ gains g·δ - δᵀHδ / 2 under the identity link. Under the others, a row's information
    grows at most by the factor exp(m) when its predictor moves by m, and m = √2 |δ| bounds that
    for all rows. So the step gains at least g·δ - δᵀHδ (exp(m) - 1 - m) / m², which is `curved`.
    """

    __slots__ = ("basis", "coefficients", "curved", "gradient", "information", "table")

    def __init__(self, coefficients: Array, design: Design, *, curved: bool) -> None:
        self.coefficients, self.curved = coefficients, curved
        self.basis, self.table = design.basis, design.table
        n_pairs, size = coefficients[:, :, 0].size, self.basis.loadings.shape[1]
        self.gradient = recordable.zeros((n_pairs, size))
        self.information = recordable.zeros((n_pairs, size * (size + 1) // 2))  # Lower triangles.

    def __iadd__(self, other: Self) -> Self:
        recordable.add(self.gradient, other.gradient)
        recordable.add(self.information, other.information)
        return self

    def __imul__(self, weight: float) -> Self:
        recordable.scale(self.gradient, weight)
        recordable.scale(self.information, weight)
        return self

    def add_window(self, window: Window, x: Array, scores: Array, information: Array) -> None:
        """Add the weighted first and minus second derivatives of each row, by its predictor."""
        regressors, products = map(
            window.buffer, (self.gradient.shape[1], self.information.shape[1])
        )
        _expand(x, *self.basis[:2], regressors, products)
        window.add_outer_products(scores, regressors, self.gradient)
        window.add_outer_products(information, products, self.information)

    def best(self, saturation: float | None = None) -> Array:
        """The coefficients after Newton's step, or with a `saturation` after a safe part of it.

        A row whose predictor is beyond ± `saturation` must have no information, or no weight.
        """
        new, size = recordable.copy(self.coefficients), self.gradient.shape[1]
        by_pair = new.reshape(len(self.gradient), -1)
        steps, reaches = np.empty(by_pair.shape), np.empty(len(by_pair))
        sums, scratch = (self.gradient, self.information), np.empty((size + 1, size))
        _find_newton_steps(*sums, *self.basis[:2], scratch, steps, reaches)
        if saturation is not None:
            _shorten(self.table, saturation, by_pair, reaches, steps)
        recordable.add(by_pair, steps)
        return new

    def change_to(self, coefficients: Array) -> Change:
        n_pairs = len(self.gradient)
        change = Change(
            np.empty(self.gradient.shape), np.empty(self.gradient.shape), np.empty(n_pairs)
        )
        old, new = self.coefficients.reshape(n_pairs, -1), coefficients.reshape(n_pairs, -1)
        _measure(
            self.gradient, self.information, self.basis.loadings, self.curved, old, new, *change
        )
        return change

    def by_coefficient(self, slopes: Array) -> Array:
        """A gradient by δ as one by the coefficients."""
        by_pair = slopes.reshape(*self.coefficients.shape[:2], -1)
        return np.einsum("kdi,ci->kdc", by_pair, self.basis.loadings)


@kernel
def _expand(x: Array, centres: Array, whitener: Array, regressors: Array, products: Array) -> None:
    for t in range(len(x)):
        at = 0
        for i in range(regressors.shape[1]):
            value = splat(0.0 if i else 1.0)
            for c in range(len(centres) if i else 0):
                value += (load(x, t, c) - load(centres, c)) * load(whitener, i - 1, c)
            store(regressors, value, t, i)
            for j in range(i + 1):
                store(products, value * load(regressors, t, j), t, at + j)
            at += i + 1


@kernel
def _find_newton_steps(
    gradient: Array,
    information: Array,
    centres: Array,
    whitener: Array,
    lower: Array,
    steps: Array,
    reaches: Array,
) -> None:
    """By Cholesky's method, with g as the last row. What a state's rows leave open stays.

    `steps` are those of the coefficients, and `reaches` the bounds m on how far they move a row.
    """
    size = gradient.shape[1]
    for pair in range(len(gradient)):
        for j in range(size):
            own = information[pair, j * (j + 3) // 2]
            for i in range(j, size + 1):
                rest = information[pair, i * (i + 1) // 2 + j] if i < size else gradient[pair, j]
                for m in range(j):
                    rest -= lower[i, m] * lower[j, m]
                if i > j:
                    lower[i, j] = rest * lower[j, j]
                else:  # The diagonal holds inverses. No regressor is longer than the first.
                    is_known = rest > _COLLINEAR * own + 1e-24 * information[pair, 0] + LEAST_WEIGHT
                    lower[j, j] = 1 / math.sqrt(rest) if is_known else 0.0
        reach = 0.0
        for j in range(size - 1, -1, -1):
            for i in range(j + 1, size):
                lower[size, j] -= lower[i, j] * lower[size, i]
            lower[size, j] *= lower[j, j]
            reach += 2 * lower[size, j] * lower[size, j]
        is_finite = reach < math.inf
        shift, reaches[pair] = lower[size, 0], math.sqrt(reach) if is_finite else 0.0
        for c in range(len(centres)):
            slope = 0.0
            for i in range(1, size):
                slope += lower[size, i] * whitener[i - 1, c]
            steps[pair, c + 1] = slope if is_finite else 0.0
            shift -= slope * centres[c]
        steps[pair, 0] = shift if is_finite else 0.0


@kernel
def _shorten(
    table: Array, saturation: float, coefficients: Array, reaches: Array, steps: Array
) -> None:
    """If no row's predictor moves by more than m, the share log(1 + m) / m gains most for sure.

    A few far covariates make the bound m huge, and so would stall the fit. A long step therefore
    looks at how far each row moves, and leaves out the rows that stay saturated.
    """
    n_slopes = steps.shape[1] - 1
    for pair in range(len(steps)):
        reach, share = reaches[pair], 1.0
        longest = reach if reach < 1 else 0.0
        for t in range(0 if reach < 1 else len(table)):
            move, predictor = load(steps, pair, 0), load(coefficients, pair, 0)
            for c in range(n_slopes):
                move += load(table, t, c) * load(steps, pair, c + 1)
                predictor += load(table, t, c) * load(coefficients, pair, c + 1)
            if table.shape[1] > n_slopes:
                predictor += load(table, t, n_slopes)
            distance, room = math.fabs(move), math.fabs(predictor) - saturation
            if room < 0:
                longest = maximum(distance, longest)
            elif move * predictor < 0 and room < share * distance:
                share = minimum(maximum(room, math.log1p(distance)) / distance, share)
        if longest > 0:
            share = minimum(math.log1p(longest) / longest, share)
        if reach > 0:
            share = maximum(share, math.log1p(reach) / reach)
        for c in range(n_slopes + 1):
            steps[pair, c] *= share


@inline
def _growth(m: float) -> tuple[float, float]:
    """(exp(m) - 1 - m) / m², and its derivative over m."""
    if m < 1e-3:
        rise = 1 / 6 + m * (1 / 12 + m / 40)
        return 1 / 2 + m * (1 / 6 + m * (1 / 24 + m / 120)), rise / m if m > 1e-150 else 0.0
    grown = math.expm1(m if m < 300 else 300.0)
    value = (grown - m) / (m * m) if m < 300 else grown
    return value, (grown - 2 * m * value) / (m * m * m) if m < 300 else 0.0


@kernel
def _measure(
    gradient: Array,
    information: Array,
    loadings: Array,
    curved: bool,
    old: Array,
    new: Array,
    steps: Array,
    slopes: Array,
    gains: Array,
) -> None:
    size = gradient.shape[1]
    for pair in range(len(gradient)):
        reach = linear = square = 0.0
        for i in range(size):
            step = 0.0
            for c in range(len(loadings)):
                step += (new[pair, c] - old[pair, c]) * loadings[c, i]
            steps[pair, i], reach = step, reach + 2 * step * step
        for i in range(size):
            product = 0.0
            for j in range(size):
                at = i * (i + 1) // 2 + j if j < i else j * (j + 1) // 2 + i
                product += information[pair, at] * steps[pair, j]
            slopes[pair, i] = product
            linear += gradient[pair, i] * steps[pair, i]
            square += product * steps[pair, i]
        factor, rise = _growth(math.sqrt(reach) if curved else 0.0)
        gains[pair] = linear - factor * square
        for i in range(size):
            loss = factor * slopes[pair, i] + square * rise * steps[pair, i]
            slopes[pair, i] = gradient[pair, i] - 2 * loss
