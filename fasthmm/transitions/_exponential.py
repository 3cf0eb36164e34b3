"""expm(Q Δt) for each row, and the expected jumps and durations behind it, by uniformisation.

With λ the largest rate of leaving, R = I + Q / λ is a transition matrix, and expm(Q Δt) is the
mean of Rⁿ for n ~ Poisson(λ Δt). A long gap is halved first, and the result squared. No term is
negative, so nothing cancels, however stiff or defective Q is. Where all rows share Q, they share
one table of its powers.

The derivative D of Σ G ∘ expm(Q Δt) by Q, at G = ξ / expm(Q Δt), holds the statistics: D[i, i] is
the expected time in state i, and Q[i, j] D[i, j] the expected number of jumps from i to j.

`inputs` is `[step, column, lane]`, with the columns `GAP`, `SEEN` and then the covariates.
"""

from typing import Any, NamedTuple

import numpy as np

from fasthmm._engine import Statistics
from fasthmm._engine.problem import Smoothed
from fasthmm._engine.workspace import aligned_empty
from fasthmm._model.kept_rows import KeptRows
from fasthmm._simd import recordable
from fasthmm._simd.elementary import exp, log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.outer import add_outer_products
from fasthmm._simd.vectors import (
    LANES,
    flush_subnormals,
    lanes_where,
    least,
    load,
    maximum,
    minimum,
    restore_mode,
    short_loop,
    splat,
    store,
    total,
    where,
)
from fasthmm._typing import Array
from fasthmm.transitions._by_row import RowChain, RowMatrices

GAP, SEEN, FIRST_COVARIATE = range(3)
# `SEEN` is the exact state that a row is known to be in, or else: that it is in none of them; that
# it has an observation, which tells; that it has none, and so enters none; that it is yet to come.
IN_NONE, OBSERVED, MISSING, FUTURE = -1.0, -2.0, -3.0, -4.0
LARGEST_EFFECT = 300.0  # Of covariates on a log rate, so that no rate overflows.

_NEGLIGIBLE = 1e-16  # A term, against the entry that it adds to.
# The largest λ Δt of a series whose terms come from the table, and of one that multiplies them out.
_SHARED_REACH, _OWN_REACH, _MOST_TERMS = 4.0, 0.5, 35
_KEPT_SQUARES = 72  # The statistics need each square, which limits λ Δt for them.
_LONGEST, _LONGEST_KEPT = 1e300, 2.0**68
_STEPS = 256 // LANES  # Whose weights stay in the cache.
# The matrices in `work[slot, i K + j, lane]`. `_RATES` has no diagonal, and `_SPEED` only
# λ and then the least entry of R off its diagonal.
_RATES, _UNIFORM, _SPEED, _JUMPS, _ADJOINT, _TAIL, _DERIVATIVE, _SPARE, _SQUARES = range(9)
_SET, _ADD_LEFT_TRANSPOSED, _ADD_RIGHT_TRANSPOSED = range(3)


class Generator(NamedTuple):
    """Q[i, j] = rates[i, j] exp(slopes[i, j] · (x - baseline)) off the diagonal."""

    rates: Array
    slopes: Array
    baseline: Array
    exact: Array  # The states whose entry is seen at its exact time.
    powers: Array  # Rⁿ as `[n, i K + j]`, if there are no covariates.

    @classmethod
    def of(cls, rates: Array, slopes: Array, baseline: Array, exact: Array) -> "Generator":
        width = -(-rates.size // 4) * 4
        new = cls(rates, slopes, baseline, exact, np.zeros((_MOST_TERMS + len(rates), width)))
        if not len(baseline):
            _tabulate(new, _NO_INPUTS, _allocate(_SQUARES, width, LANES))
        return new


_NO_INPUTS = np.zeros((1, FIRST_COVARIATE, LANES))


def _allocate(*shape: int) -> Array:
    return aligned_empty(shape[0] * shape[1] * shape[2]).reshape(shape)


@kernel
def _multiply(work: Array, n: int, left: int, right: int, form: int, out: int) -> None:
    """Set the slot `out` to the product of two others, or add one with a transposed factor."""
    left_i, left_k = (1, n) if form == _ADD_LEFT_TRANSPOSED else (n, 1)
    right_k, right_j = (1, n) if form == _ADD_RIGHT_TRANSPOSED else (n, 1)
    for i in range(n):
        for j in range(n):
            entry = splat(0.0) if form == _SET else load(work, out, i * n + j)
            for k in range(n):
                short_loop()
                factor = load(work, left, i * left_i + k * left_k)
                entry += factor * load(work, right, k * right_k + j * right_j)
            store(work, entry, out, i * n + j)


@kernel
def _copy(work: Array, source: int, target: int) -> None:
    """A `source` of -1 stands for zeros."""
    for edge in range(work.shape[1]):
        short_loop()
        store(work, splat(0.0) if source < 0 else load(work, source, edge), target, edge)


@kernel
def _uniformise(generator: Generator, inputs: Array, t: int, work: Array) -> None:
    """Fill `_RATES`, `_SPEED` and `_UNIFORM`."""
    rates, slopes, baseline, _, _ = generator
    n, speed = len(rates), splat(1e-290)
    for i in range(n):
        leaving = splat(0.0)
        for j in range(n):
            rate = splat(load(rates, i, j))
            if len(baseline) and load(rates, i, j) > 0:
                effect = splat(0.0)
                for c in range(len(baseline)):
                    short_loop()
                    offset = load(inputs, t, FIRST_COVARIATE + c) - load(baseline, c)
                    effect += offset * load(slopes, i, j, c)
                rate *= exp(minimum(maximum(effect, -LARGEST_EFFECT), LARGEST_EFFECT))
            store(work, rate, _RATES, i * n + j)
            leaving += rate
        store(work, leaving, _UNIFORM, i * n + i)
        speed = maximum(leaving, speed)
    store(work, speed, _SPEED, 0)
    inverse, rarest = 1.0 / speed, speed
    for i in range(n):
        staying = speed - load(work, _UNIFORM, i * n + i)
        for j in range(n):
            short_loop()
            rate = staying if i == j else load(work, _RATES, i * n + j)
            store(work, rate * inverse, _UNIFORM, i * n + j)
            rarest = rarest if i == j else minimum(rate, rarest)
    store(work, splat(least(rarest * inverse)), _SPEED, 1)


@kernel
def _tabulate(generator: Generator, inputs: Array, work: Array) -> None:
    n, powers = len(generator.rates), generator.powers
    _uniformise(generator, inputs, 0, work)
    for i in range(n):
        powers[0, i * n + i] = 1.0
    for term in range(1, len(powers)):
        for i in range(n):
            for j in range(n):
                entry = 0.0
                for k in range(n):
                    short_loop()
                    entry += load(powers, term - 1, i * n + k) * load(work, _UNIFORM, k * n + j, 0)
                powers[term, i * n + j] = entry


@inline
def _poisson(
    inputs: Array, t: int, n: int, reach: float, longest: float, work: Array, out: Array, at: int
) -> tuple[int, int]:
    """Store Poisson's weights in `out[at]`. Returns their number, and how often Δt was halved.

    Terms go on until they are negligible beside the rarest single jump. If that is too rare, n
    more than the largest entry needs will do, since no other takes n jumps to reach.
    """
    mean = minimum(load(inputs, t, GAP) * load(work, _SPEED, 0), longest)
    top, scale, n_halvings = -least(-mean), 1.0, 0
    while top * scale > reach:
        scale, n_halvings = 0.5 * scale, n_halvings + 1
    mean, top = mean * scale, top * scale
    weight, bound, term, n_more = exp(-mean), 1.0, 0, n + (n == 1)
    enough = _NEGLIGIBLE * top * load(work, _SPEED, 1, 0)
    while n_more and bound >= enough:
        short_loop()
        store(out, weight, at, term)
        term += 1
        inverse = 1.0 / term
        weight, bound = weight * (mean * inverse), bound * (top * inverse)
        n_more -= bound < _NEGLIGIBLE
    return term, n_halvings


@inline
def _exponential(
    generator: Generator, weights: Array, at: int, n_terms: int, n_squares: int, work: Array
) -> int:
    """Sum the series into `_SQUARES`, and square it into the next slots. Returns the last one."""
    n, powers, slot = len(generator.rates), generator.powers, _SQUARES
    if len(generator.baseline):
        _copy(work, -1, slot)
        for term in range(n_terms - 1, -1, -1):  # Horner's rule.
            _multiply(work, n, _UNIFORM, slot, _SET, _SPARE)
            _copy(work, _SPARE, slot)
            for i in range(0, n * n, n + 1):
                store(work, load(work, slot, i) + load(weights, at, term), slot, i)
    else:
        for edge in range(0, n * n, 4):
            a = b = c = d = splat(0.0)
            for term in range(n_terms):
                short_loop()
                weight = load(weights, at, term)
                a += weight * load(powers, term, edge)
                b += weight * load(powers, term, edge + 1)
                c += weight * load(powers, term, edge + 2)
                d += weight * load(powers, term, edge + 3)
            store(work, a, slot, edge)
            store(work, b, slot, edge + 1)
            store(work, c, slot, edge + 2)
            store(work, d, slot, edge + 3)
    for square in range(n_squares):
        root, slot = slot, _SQUARES + (square + 1) % _KEPT_SQUARES
        _multiply(work, n, root, root, _SET, slot)
        for row in range(0, n * n, n):  # Or the error of its sum would double with each square.
            row_sum = splat(0.0)
            for edge in range(row, row + n):
                short_loop()
                row_sum += load(work, slot, edge)
            inverse = 1.0 / row_sum
            for edge in range(row, row + n):
                short_loop()
                store(work, load(work, slot, edge) * inverse, slot, edge)
    return slot


@kernel
def fill_matrices(
    generator: Generator, inputs: Array, in_logs: bool, work: Array, weights: Array, out: Array
) -> None:
    """out[t, i K + j] = expm(Q Δt)[i, j], or the density of entering an exact j just then."""
    mode = flush_subnormals()
    n, varies = len(generator.rates), len(generator.baseline) > 0
    reach = _OWN_REACH if varies else _SHARED_REACH
    for t in range(len(out)):
        if varies or not t:
            _uniformise(generator, inputs, t, work)
        n_terms, n_squares = _poisson(inputs, t, n, reach, _LONGEST, work, weights, 0)
        slot = _exponential(generator, weights, 0, n_terms, n_squares, work)
        seen = load(inputs, t, SEEN)
        for end in generator.exact:
            is_in = where(seen == float(end), 1.0, splat(0.0))
            may_enter = where(seen == OBSERVED, 1.0, is_in)
            may_stay = where(seen < IN_NONE, 1.0, is_in)
            for i in range(n):
                density = may_stay if i == end else splat(0.0)
                for j in range(n):
                    short_loop()
                    density += (
                        may_enter * load(work, slot, i * n + j) * load(work, _RATES, j * n + end)
                    )
                edge = i * n + end
                store(work, where(seen == FUTURE, load(work, slot, edge), density), slot, edge)
        for j in range(n):
            is_possible = (seen < 0.0) | (seen == float(j))
            for edge in range(j, n * n, n):
                short_loop()
                entry = where(is_possible, load(work, slot, edge), 0.0)
                store(out, log(entry) if in_logs else entry, t, edge)
    restore_mode(mode)


@kernel
def _differentiate(n: int, n_terms: int, weights: Array, series: Array, work: Array) -> None:
    """Set `_DERIVATIVE` to that of Σ Wₙ ∘ Rⁿ by R, by Horner's rule on both sides.

    Wₙ is `series[n]` or, if that is empty, `weights[0, n]` times `_ADJOINT`.
    """
    _copy(work, -1, _TAIL)
    _copy(work, -1, _DERIVATIVE)
    for term in range(n_terms - 1, 0, -1):
        for edge in range(n * n):
            short_loop()
            if len(series):
                store(work, splat(load(series, term, edge)), _SPARE, edge)
            else:
                store(work, load(weights, 0, term) * load(work, _ADJOINT, edge), _SPARE, edge)
        _multiply(work, n, _TAIL, _UNIFORM, _ADD_RIGHT_TRANSPOSED, _SPARE)
        _copy(work, _SPARE, _TAIL)
        _multiply(work, n, _UNIFORM, _DERIVATIVE, _ADD_LEFT_TRANSPOSED, _SPARE)
        _copy(work, _SPARE, _DERIVATIVE)


@kernel
def _add_statistics(
    generator: Generator,
    inputs: Array,
    matrices: Array,
    xi: Array,
    work: Array,
    weights: Array,
    series: Array,
    jumps: Array,
    durations: Array,
) -> None:
    """Add the rows to `series`, and the jumps into exact states to `jumps`.

    With covariates there is no `series`: each row's jumps replace its `xi`, and its times in each
    state go to `durations`.
    """
    mode = flush_subnormals()
    n, varies = len(generator.rates), len(generator.baseline) > 0
    reach, most_terms = _OWN_REACH if varies else _SHARED_REACH, 0
    for t in range(len(xi)):
        at = 0 if varies else t % _STEPS
        if varies or not t:
            _uniformise(generator, inputs, t, work)
            _copy(work, -1, _JUMPS)
        for edge in range(n * n):
            short_loop()
            entry = maximum(load(matrices, t, edge), 1e-280)
            store(work, load(xi, t, edge) / entry, _ADJOINT, edge)
        n_terms, n_squares = _poisson(inputs, t, n, reach, _LONGEST_KEPT, work, weights, at)
        entering, whole = splat(0.0), _SQUARES + n_squares
        for end in generator.exact:
            for edge in range(end, n * n, n):
                short_loop()
                entering += load(xi, t, edge)
        enters = lanes_where(entering > 0.0) != 0
        if n_squares or enters:
            _exponential(generator, weights, at, n_terms, n_squares, work)
        for which in range(len(generator.exact) * enters):  # By one last jump, from any state j.
            end = generator.exact[which]
            for i in range(n):
                if i != end:
                    ratio = load(work, _ADJOINT, i * n + end)
                    store(work, splat(0.0), _ADJOINT, i * n + end)
                    for j in range(n):
                        short_loop()
                        share = ratio * load(work, _RATES, j * n + end)
                        store(work, load(work, _ADJOINT, i * n + j) + share, _ADJOINT, i * n + j)
                        last = share * load(work, whole, i * n + j)
                        store(work, load(work, _JUMPS, j * n + end) + last, _JUMPS, j * n + end)
        for root in range(_SQUARES + n_squares - 1, _SQUARES - 1, -1):
            _copy(work, -1, _SPARE)
            _multiply(work, n, _ADJOINT, root, _ADD_RIGHT_TRANSPOSED, _SPARE)
            _multiply(work, n, root, _ADJOINT, _ADD_LEFT_TRANSPOSED, _SPARE)
            _copy(work, _SPARE, _ADJOINT)
        if varies:
            _differentiate(n, n_terms, weights, series, work)
            for edge in range(n * n):
                within = load(work, _DERIVATIVE, edge) / load(work, _SPEED, 0)
                store(xi, within * load(work, _RATES, edge) + load(work, _JUMPS, edge), t, edge)
                if edge % (n + 1) == 0:
                    store(durations, within, t, edge // n)
            continue
        for edge in range(n * n):
            short_loop()
            store(xi, load(work, _ADJOINT, edge), t, edge)
        for term in range(n_terms, most_terms):  # All steps of a block get as many terms.
            short_loop()
            store(weights, splat(0.0), at, term)
        for term in range(most_terms, n_terms):
            for earlier in range(at):
                short_loop()
                store(weights, splat(0.0), earlier, term)
        most_terms = n_terms if n_terms > most_terms else most_terms
        if at == _STEPS - 1 or t == len(xi) - 1:
            add_outer_products(weights, xi[t - at :], 0, at + 1, series[:most_terms])
            most_terms = 0
    if len(xi) and not varies:
        for edge in range(n * n):
            jumps[edge // n, edge % n] += total(load(work, _JUMPS, edge))
    restore_mode(mode)


@kernel
def _conclude(
    generator: Generator,
    inputs: Array,
    series: Array,
    work: Array,
    weights: Array,
    jumps: Array,
    durations: Array,
) -> None:
    """Add to `jumps`, and set `durations`, from the `series` of all rows."""
    mode = flush_subnormals()
    n, n_terms = len(jumps), len(series)
    _uniformise(generator, inputs, 0, work)
    _differentiate(n, n_terms, weights, series, work)
    for i in range(n):
        durations[i] = work[_DERIVATIVE, i * n + i, 0] / work[_SPEED, 0, 0]
        for j in range(n):
            if i != j:
                jumps[i, j] += work[_DERIVATIVE, i * n + j, 0] * work[_UNIFORM, i * n + j, 0]
    restore_mode(mode)


class ContinuousMatrices(RowMatrices):
    def __init__(self, generator: Generator, inputs: Array) -> None:
        n_states = len(generator.rates)
        super().__init__(n_states, inputs, 0.7 * n_states + 1 if len(generator.baseline) else 0.6)
        self.generator = generator

    def scratch(self, take: Any) -> tuple[Array, Array]:
        """The kernels' `work` and `weights`."""
        take, (n_terms, width) = take or _allocate, self.generator.powers.shape
        return take(_SQUARES + _KEPT_SQUARES, width, LANES), take(_STEPS, n_terms, LANES)

    def fill(self, inputs: Array, in_logs: bool, scratch: tuple[Array, ...], out: Array) -> None:
        fill_matrices(self.generator, inputs, in_logs, *scratch, out)


class ContinuousChain(RowChain):
    """Its statistics are the expected "jumps" `[i, j]` and "durations" `[i]`.

    With covariates, "moments" `[i, j]` sums them over the jumps, as offsets from the baseline, and
    "departures" keeps each row's offsets and durations.
    """

    matrices: ContinuousMatrices

    def __init__(self, generator: Generator, inputs: Array) -> None:
        super().__init__(len(generator.rates), ContinuousMatrices(generator, inputs))
        self.generator, self._varies = generator, len(generator.baseline) > 0

    def n_statistics(self) -> int:
        return self.generator.powers.size + self.generator.slopes.size

    def new_counts(self, semiring: Any) -> Statistics:
        rates, slopes, _, _, powers = self.generator
        counts: Statistics = {"jumps": recordable.zeros(rates.shape)}
        if self._varies:
            return counts | {"moments": np.zeros(slopes.shape), "departures": KeptRows()}
        return counts | {"series": recordable.zeros((len(powers), rates.size))}

    def count(self, smoothed: Smoothed, counts: Statistics) -> None:
        window, inputs, generator = smoothed.window, smoothed.covariates, self.generator
        matrices, xi = self.probabilities(smoothed), self.xi(smoothed)
        scratch = self.matrices.scratch(window.take)
        sums = counts.get("series", _NO_SERIES), counts["jumps"]
        for steps in window.slices(3 * self.matrices.cost, window.begin, window.end):
            own = slice(*steps)
            durations = np.empty((len(xi[own]) * self._varies, len(generator.rates), LANES))
            rows = inputs[own], matrices[own], xi[own]
            _add_statistics(generator, *rows, *scratch, *sums, durations)
            if self._varies:
                offsets = inputs[own, FIRST_COVARIATE:] - generator.baseline[:, None]
                moments = np.einsum("tel,tcl->ec", xi[own], offsets)
                counts["jumps"] += xi[own].sum(axis=0).sum(axis=1).reshape(generator.rates.shape)
                counts["moments"] += moments.reshape(generator.slopes.shape)
                counts["departures"].blocks.append((offsets, durations))

    def finish(self, semiring: Any, counts: Statistics) -> Statistics:
        if not self._varies:
            counts["durations"] = durations = np.empty(len(self.generator.rates))
            work = _allocate(_SQUARES, self.generator.powers.shape[1], LANES)
            series, jumps = counts.pop("series"), counts["jumps"]
            _conclude(self.generator, _NO_INPUTS, series, work, _NO_INPUTS, jumps, durations)
        return counts


_NO_SERIES = np.empty((0, 0))
