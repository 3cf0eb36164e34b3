"""Rows with missing columns under a full covariance: exact marginals and EM's expectations.

One state at a time, each gap is filled with its expectation given the rest of its row. The kernels
for complete rows then do most of the work, and what the gaps change is added to their results.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fasthmm._engine import Window
from fasthmm._simd import recordable
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import LANES, dot, load, splat, store, where
from fasthmm._typing import Array
from fasthmm.emissions._normal.matrices import LOG_ROOT_TWO_PI, cholesky
from fasthmm.emissions._normal.moments import Moments

# The precision matrix costs digits if a missing column is nearly collinear with others. That shows
# in its pivot, as a share of its precision, or in the share of its variance that they leave open.
_LEAST_PIVOT, _LEAST_UNEXPLAINED = 1e-4, 1e-9
_HASH_FACTOR = 40503  # 2¹⁶ over the golden ratio.
_NOTHING = np.empty((0, 0, 0))


class Gaps(NamedTuple):
    """A window's incomplete rows, in groups that lack the same columns."""

    steps: Array
    lanes: Array
    rows: Array  # Each row's lags, if the model has any, and then its values.
    bounds: Array  # The first row of each group, and then the number of rows.


def find_gaps(x: Array, n_lags: int = 0, usable: Array = _NOTHING) -> Gaps:
    """Those of a buffer that begins `n_lags` steps early, except in rows where `usable` is 0."""
    places, keys = np.empty(len(x) * LANES, np.int64), np.empty(len(x) * LANES, np.uint16)
    n_rows = _list_gaps(x[n_lags:], usable, np.empty((1, LANES)), places, keys)
    steps, lanes, bounds = np.empty((3, n_rows + 1), np.int64)
    rows = np.empty((n_rows, (n_lags + 1) * x.shape[1]))
    order = keys[:n_rows].argsort(kind="stable")
    n_groups = _group_gaps(x, places, order, steps, lanes, rows, bounds)
    return Gaps(steps[:n_rows], lanes[:n_rows], rows, bounds[: n_groups + 1])


@kernel
def _list_gaps(x: Array, usable: Array, hashes: Array, places: Array, keys: Array) -> int:
    """Count the rows with gaps, and give each a hash of its missing columns, to sort it by."""
    n_rows = 0
    for t in range(len(x)):
        sums = splat(0.0)
        for d in range(x.shape[1]):
            value, own = load(x, t, d), (1 << d % 16) + d // 16 * d * _HASH_FACTOR % 2**16
            sums += where(value == value, splat(0.0), float(own))
        store(hashes, sums, 0)
        for lane in range(LANES):
            places[n_rows], keys[n_rows] = t * LANES + lane, int(hashes[0, lane]) % 2**16
            n_rows += hashes[0, lane] > 0 and (len(usable) == 0 or usable[t, 0, lane] > 0)
    return n_rows


@kernel
def _group_gaps(
    x: Array, places: Array, order: Array, steps: Array, lanes: Array, rows: Array, bounds: Array
) -> int:
    """Write out the rows at `places[order]`, and count the runs that lack the same columns."""
    size, n_groups = x.shape[1], 0
    for n in range(len(order)):
        step, lane, is_new = places[order[n]] // LANES, places[order[n]] % LANES, n == 0
        steps[n], lanes[n] = step, lane
        for lag in range(rows.shape[1] // size):
            for d in range(size):
                store(rows, load(x, step + lag, d, lane), n, lag * size + d)
        for d in range(rows.shape[1] - size, rows.shape[1] if n else 0):
            is_new |= math.isnan(load(rows, n, d)) != math.isnan(load(rows, n - 1, d))
        bounds[n_groups] = n
        n_groups += is_new
    bounds[n_groups] = len(order)
    return n_groups


class Conditionals:
    """What each state's normal distribution makes of rows with gaps.

    With `slopes`, as in `LagRegression`, the means are intercepts and buffers begin with the lags.
    """

    def __init__(
        self, means: Array, covars: Array, whiteners: Array, slopes: Array | None = None
    ) -> None:
        self.means, self.covars, self.slopes = means, covars, slopes
        self.precisions = np.empty(covars.shape)
        _find_precisions(whiteners, self.precisions)

    def log_density(
        self,
        window: Window,
        x: Array,
        gaps: Gaps,
        of_whole_rows: Callable[[Array, int, int], None],
        out: Array,
    ) -> None:
        """`of_whole_rows(x, first_state, end_state)` fills `out` for rows without gaps."""
        terms = np.empty((len(self.means), len(gaps.steps), 2))
        filled, fill = self._filler(window, x, gaps, terms)
        for k in range(len(self.means)):
            fill(k, _NOTHING, _NOTHING)
            of_whole_rows(filled, k, k + 1)
        _marginalise(gaps.steps, gaps.lanes, terms, out)

    def accumulate(
        self,
        window: Window,
        x: Array,
        gaps: Gaps,
        weights: Array,
        gap_weights: Array,
        centres: Array,
        moments: Moments,
    ) -> None:
        """Add the filled rows under `weights`, and their gaps' covariances under `gap_weights`."""
        filled, fill = self._filler(window, x, gaps, _NOTHING)

        def fill_and_add(k: int, is_first: bool) -> None:
            fill(k, gap_weights, moments.scatter if is_first else _NOTHING)

        moments.add_window(window, filled, weights, centres, slopes=self.slopes, fill=fill_and_add)

    def _filler(
        self, window: Window, x: Array, gaps: Gaps, terms: Array
    ) -> tuple[Array, Callable[[int, Array, Array], None]]:
        """A copy of `x`, and a function that runs `_condition` on it for one state."""
        size, filled = x.shape[1], window.take(*x.shape)
        recordable.assign(filled, x)
        slopes = _NOTHING if self.slopes is None else self.slopes
        model = self.means, slopes, self.covars, self.precisions
        scratch = np.empty(size, np.int64), np.empty((size, size)), np.empty((3, size))
        steps = (0, len(x)) if len(terms) else (window.begin, window.end)
        past_lags = filled[slopes.shape[2] // size :]

        def fill(k: int, weights: Array, scatter: Array) -> None:
            for groups in window.slices(0.1 * size**3 / LANES, 0, len(gaps.bounds) - 1):
                _condition(
                    *gaps, *groups, *steps, k, *model, weights, *scratch, past_lags, terms, scatter
                )

        return filled, fill


@kernel
def _find_precisions(whiteners: Array, precisions: Array) -> None:
    """Σ⁻¹ = Wᵀ W."""
    n_states, size, _ = whiteners.shape
    for k in range(n_states):
        for i in range(size):
            row = precisions[k, i]
            for j in range(i + 1):
                row[j] = 0.0
            for m in range(i, size):
                other, factor = whiteners[k, m], whiteners[k, m, i]
                for j in range(i + 1):
                    row[j] += factor * other[j]
            for j in range(i):
                precisions[k, j, i] = row[j]


@kernel
def _marginalise(steps: Array, lanes: Array, terms: Array, out: Array) -> None:
    for k in range(len(terms)):
        for n in range(len(steps)):
            density = terms[k, n, 0] + (out[steps[n], k, lanes[n]] if terms[k, n, 1] else 0.0)
            out[steps[n], k, lanes[n]] = density if density > -math.inf else -math.inf


@kernel
def _condition(
    steps: Array,
    lanes: Array,
    rows: Array,
    bounds: Array,
    first_group: int,
    end_group: int,
    begin: int,
    end: int,
    k: int,
    means: Array,
    slopes: Array,
    covars: Array,
    precisions: Array,
    weights: Array,
    order: Array,
    lower: Array,
    work: Array,
    filled: Array,
    terms: Array,
    scatter: Array,
) -> None:
    """Write state k's expectation of each gap in the steps `begin` to `end` into `filled`.

    A group factorises the precision matrix's block for its missing columns, which is cheap if they
    are few. If they are many, or nearly collinear, it factorises the covariance of those it has.

    Unless they are empty, `scatter` gains the gaps' covariances under `weights`, and `terms[k, n]`
    receives a log-density and whether that of the filled row is to be added to it. If it is not,
    the gaps stay NaN.
    """
    size, n_lags, centre, offsets, solved = len(order), slopes.shape[2], work[0], work[1], work[2]
    for d in range(size):
        centre[d] = means[k, d]
    for group in range(first_group, end_group):
        weight, is_wanted, n_seen = 0.0, False, 0
        for n in range(bounds[group], bounds[group + 1]):
            if begin <= steps[n] < end:
                is_wanted = True
                weight += weights[steps[n], k, lanes[n]] if len(scatter) else 0.0
        if not is_wanted:
            continue
        for d in range(size):  # The columns that were seen come first.
            is_missing = math.isnan(load(rows, bounds[group], n_lags + d))
            order[size - 1 - (d - n_seen) if is_missing else n_seen] = d
            n_seen += not is_missing
        missing, n_missing = order[n_seen:], size - n_seen
        by_precision = n_missing < n_seen and cholesky(precisions[k], missing, n_missing, lower)
        for i in range(n_missing if by_precision else 0):
            precision = precisions[k, missing[i], missing[i]]
            by_precision &= lower[i, i] * lower[i, i] > _LEAST_PIVOT * precision
            by_precision &= precision * covars[k, missing[i], missing[i]] * _LEAST_UNEXPLAINED < 1
        columns = order[: n_seen if len(terms) else size]  # A marginal needs only those seen.
        if not by_precision:
            cholesky(covars[k], columns, size - n_missing, lower)
        constant = 0.0
        for i in range((n_missing if by_precision else n_seen) if len(terms) else 0):
            constant += (1 if by_precision else -1) * LOG_ROOT_TWO_PI - math.log(lower[i, i])

        for n in range(bounds[group], bounds[group + 1]):
            for d in range(size if n_lags else 0):
                centre[d] = means[k, d] + dot(slopes[k, d], 0, rows[n], 0, n_lags)
            for d in range(size):
                offsets[d] = load(rows, n, n_lags + d) - centre[d]
            distance = 0.0
            if by_precision:
                _expect_by_precision(precisions[k], missing, lower, offsets, solved)
            else:
                distance = _expect_by_covariance(columns, n_seen, lower, offsets, solved)
            for d in missing:
                filled[steps[n], d, lanes[n]] = centre[d] + offsets[d]
            if len(terms):
                terms[k, n, 0], terms[k, n, 1] = constant - 0.5 * distance, by_precision

        if not (weight > 0 and n_seen):
            continue
        for i in range(n_missing if by_precision else 0):  # Invert the factor, in place.
            inverse = 1 / lower[i, i]
            for j in range(i):
                entry = 0.0
                for m in range(j, i):
                    entry += load(lower, i, m) * load(lower, m, j)
                lower[i, j] = -entry * inverse
            lower[i, i] = inverse
        for i in range(n_missing):
            for j in range(i + 1):
                if by_precision:
                    entry = 0.0
                    for m in range(i, n_missing):
                        entry += load(lower, m, i) * load(lower, m, j)
                else:
                    explained = dot(lower[n_seen + i], 0, lower[n_seen + j], 0, n_seen)
                    entry = covars[k, missing[i], missing[j]] - explained
                row, column = n_lags + missing[i], n_lags + missing[j]
                scatter[k, row, column] += weight * entry
                scatter[k, column, row] = scatter[k, row, column]


@inline
def _expect_by_precision(
    precision: Array, missing: Array, lower: Array, offsets: Array, solved: Array
) -> None:
    """rᵤ = -Pᵤᵤ⁻¹ Pᵤᵥ rᵥ for the missing `offsets` u and the seen v, where Pᵤᵤ = L Lᵀ."""
    for d in missing:
        offsets[d] = 0.0
    for i in range(len(missing)):
        rest = -dot(precision[missing[i]], 0, offsets, 0, len(offsets))
        for j in range(i):
            rest -= load(lower, i, j) * solved[j]
        solved[i] = rest / lower[i, i]
    for i in range(len(missing) - 1, -1, -1):
        offsets[missing[i]] = value = solved[i] / lower[i, i]
        for j in range(i):
            solved[j] -= load(lower, i, j) * value


@inline
def _expect_by_covariance(
    order: Array, n_seen: int, lower: Array, offsets: Array, whitened: Array
) -> float:
    """rᵤ = Σᵤᵥ Σᵥᵥ⁻¹ rᵥ, from the factor of Σ in `order`. Returns rᵥᵀ Σᵥᵥ⁻¹ rᵥ."""
    distance = 0.0
    for i in range(len(order)):
        explained = dot(lower[i], 0, whitened, 0, i if i < n_seen else n_seen)
        if i < n_seen:
            whitened[i] = (offsets[order[i]] - explained) / lower[i, i]
            distance += whitened[i] * whitened[i]
        else:
            offsets[order[i]] = explained
    return distance
