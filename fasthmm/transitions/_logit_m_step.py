"""The M-step of `Logit`: a weighted multinomial logistic regression for each state.

Q(θ) = Σₜ Σ ξₜ(i, j) log Aₜ(i, j) is concave, and a sum of one term for each state i. The E-step
sums its gradient and information, from which the M-step takes one step of Newton's method (the
EM gradient algorithm; Lange, 1995).
"""

import math
from typing import Any

import numpy as np

from fasthmm._engine import Statistics
from fasthmm._model.basis import Basis
from fasthmm._model.kept_rows import KeptRows
from fasthmm._simd import recordable
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import (
    LANES,
    load,
    short_loop,
    store,
)
from fasthmm._typing import Array
from fasthmm.transitions._descent import descend
from fasthmm.transitions._logit_chain import (
    LARGE_LOGIT,
    MOST_COUPLED,
    add_rows,
    fill_matrices,
    log_normalisers,
)

_FLAT = 2e-7  # A whitened slope below this promises a gain that is lost in rounding.
_ROUNDING = 1e-13  # Of Q and of the information, for each expected transition.
# A step that changes no log-odds by more than this is sure to gain this share of its slope.
_SURE_CHANGE, _SURE_SHARE = 0.9, 0.3
_MOST_TRIALS = 6


class LogitRegression:
    """Q for the statistics of a `LogitChain`, near or far from the coefficients `coefs`."""

    def __init__(self, coefs: Array, basis: Basis, sums: Statistics, extra: Array | None) -> None:
        """A prior's `extra` transitions count as seen at the mean covariates."""
        self.basis = basis
        self.origin: Array = np.empty(coefs.shape)  # They give the same logits from z.
        _whiten_coefs(basis.centre, basis.restore, coefs, self.origin)
        self.moments, self.information = sums["moments"], sums["information"]
        self.blocks: list[Any] = sums["departures"].blocks
        self.prior_rows = _NO_ROWS
        if extra is not None:
            self.moments, self.information = map(recordable.copy, (self.moments, self.information))
            own: Statistics = {"moments": self.moments, "information": self.information}
            own["departures"] = KeptRows()
            centre, xi = np.empty((1, len(basis.centre), LANES)), np.zeros((1, extra.size, LANES))
            centre[0], xi[0, :, 0] = basis.centre[:, None], extra.ravel()
            fill_matrices(coefs, centre, False, matrices := np.empty(xi.shape))
            add_rows(basis, centre, matrices, xi, own, lambda *shape: np.empty(shape))
            (self.prior_rows,) = own["departures"].blocks

    def _evaluate(self, whitened: Array) -> tuple[float, Array]:
        """Q and its gradient, in the basis's terms."""
        n_states = len(whitened)
        seen, odds = self.moments[:, :n_states], np.empty((n_states, LANES))
        expected = np.zeros((*seen.shape, LANES))
        value = (seen * np.where(seen == 0, 0.0, whitened)).sum()
        for rows in (*self.blocks, self.prior_rows):
            for i in range(n_states if len(rows[1]) else 0):
                value -= log_normalisers(whitened, i, *rows, odds, expected[i])
        return float(value), seen - expected.sum(axis=-1)

    def q_function(self) -> tuple[float, Array]:
        """Q and its gradient at `coefs`, which need not be those of the E-step."""
        value, gradient = self._evaluate(self.origin)
        return value, self.basis.plain_gradient(gradient)

    def _curvatures(self) -> Array:
        """The `(K, K, terms, terms)` information within each transition's own coefficients."""
        (n_states, _, n_terms), packed = self.origin.shape, self.information
        if n_states <= MOST_COUPLED:
            pairs = np.eye(n_states)[np.array(np.tril_indices(n_states, -1))].sum(axis=0)
            packed = np.einsum("imp,mj->ijp", packed, pairs)
        curvatures, (p, q) = np.empty((*self.origin.shape, n_terms)), np.triu_indices(n_terms)
        curvatures[..., p, q] = curvatures[..., q, p] = packed
        return curvatures

    def _maximize(self, references: Array, coefs: Array) -> None:
        """By L-BFGS, along axes in which each transition's curvature is about one."""
        recordable.give_up()
        free, size = self.origin[..., 0] > -np.inf, self.moments[:, : len(coefs), 0].sum()
        free[np.arange(len(free)), references] = False
        if not (size > 0 and free.any()):
            return
        self.blocks = [tuple(map(np.concatenate, zip(*self.blocks, strict=True)))]
        before, gradient = self._evaluate(self.origin)
        slope = gradient[free] / size
        curvatures, axes = np.linalg.eigh(self._curvatures()[free] / size)
        # The ridge keeps a first step near one logit, and steps that the data leave open small.
        ridge = (
            np.sqrt(np.square(slope).sum(axis=1, keepdims=True))
            + 1e-10 * curvatures[:, -1:]
            + 1e-16
        )
        axes /= np.sqrt(np.abs(curvatures) + ridge)[:, None, :]
        length = np.sqrt(np.square(np.einsum("mp,mpq->mq", slope, axes)).sum())
        if not length > (flat := _FLAT * math.sqrt(1 + abs(before) / size)):
            return
        axes *= length  # L-BFGS begins with a step of length one, which is then Newton's.

        def shift(point: Array) -> Array:
            change = np.zeros_like(coefs)
            change[free] = np.einsum("mpq,mq->mp", axes, point.reshape(slope.shape))
            return change

        def loss(point: Array) -> tuple[float, Array]:
            value, gradient = self._evaluate(self.origin + shift(point))
            along = np.einsum("mp,mpq->mq", gradient[free], axes).ravel()
            return (before - value) / (size * length**2), -along / (size * length**2)

        if (point := descend(loss, slope.size, flat / length)) is not None:
            change = shift(point)
            change[..., 1:] = np.einsum("ijz,cz->ijc", change[..., 1:], self.basis.whiten)
            change[..., 0] -= (change[..., 1:] * self.basis.centre).sum(axis=-1)
            coefs += change

    def step(self, references: Array, coefs: Array) -> bool:
        """Raise Q by changing `coefs`, which are the E-step's. Says if the sums alone sufficed."""
        n_states, _, n_terms = coefs.shape
        if n_states > MOST_COUPLED:
            self._maximize(references, coefs)
            return False
        size = n_terms * n_states
        scratch = (
            np.empty((size + 1, size)),
            np.empty(n_states, np.int64),
            np.empty((n_states, n_terms)),
            np.empty(coefs.shape),
            np.empty((n_states, LANES)),
            np.empty((0, 0, LANES)),
        )
        given = self.basis, self.origin, references, self.moments, self.information, self.prior_rows
        if len(self.blocks) == 1:
            _newton_steps(*given, self.blocks[0], 0, n_states, *scratch, coefs)
            return False
        recordable.give_up()
        if (first := _newton_steps(*given, _NO_ROWS, 0, n_states, *scratch, coefs)) == n_states:
            return True
        rows = tuple(map(np.concatenate, zip(*self.blocks, strict=True)))
        for i in range(first, n_states):  # Short calls, so that Ctrl-C works.
            _newton_steps(*given, rows, i, i + 1, *scratch, coefs)
        return False

    def unbounded(self) -> Array:
        """Where the standard error, in some direction, exceeds any log-odds that matter.

        That is the mark of separation: a coefficient runs off, and its error grows still faster.
        """
        terms, possible = np.append(True, self.basis.varying), self.origin[..., 0] > -np.inf
        coefs = np.where(possible[..., None], self.origin[..., terms], 0.0)
        curvatures, axes = np.linalg.eigh(self._curvatures()[..., terms, :][..., terms])
        sizes = abs(np.einsum("imp,ijpq->ijmq", coefs, axes)).max(axis=2)
        return np.asarray(
            possible & (curvatures * np.maximum(sizes, LARGE_LOGIT) ** 2 < 1).any(axis=-1)
        )


_NO_ROWS: tuple[Array, Array] = np.empty((0, 0, LANES)), np.empty((0, 0, LANES))


@kernel
def _whiten_coefs(centre: Array, restore: Array, coefs: Array, out: Array) -> None:
    for i in range(len(coefs)):
        for j in range(len(coefs)):
            out[i, j, 0] = coefs[i, j, 0]
            for z in range(len(centre)):
                out[i, j, 0] += coefs[i, j, 1 + z] * centre[z]
                out[i, j, 1 + z] = 0.0
                for c in range(len(centre)):
                    out[i, j, 1 + z] += coefs[i, j, 1 + c] * restore[c, z]


@inline
def _curvature(information: Array, i: int, j: int, k: int, at: int) -> float:
    """Entry `at` of the block of the information that joins i → j with i → k, for k ≤ j."""
    if k < j:
        return -load(information, i, j * (j - 1) // 2 + k, at)
    value = 0.0
    for m in range(len(information)):
        short_loop()
        if m != j:
            pair = j * (j - 1) // 2 + m if m < j else m * (m - 1) // 2 + j
            value += load(information, i, pair, at)
    return value


@inline
def _solve(matrix: Array, size: int, ridge: float) -> None:
    """Multiply row `size` by (H + ridge)⁻¹, for the H whose lower triangle lies above it."""
    for a in range(size + 1):  # Cholesky's factor, which carries the last row along.
        for b in range(a + 1 if a < size else size):
            rest = load(matrix, a, b)
            for m in range(b):
                short_loop()
                rest -= load(matrix, a, m) * load(matrix, b, m)
            if a == b:
                store(matrix, 1 / math.sqrt(abs(rest) + ridge), a, a)
            else:
                store(matrix, rest * load(matrix, b, b), a, b)
    for a in range(size - 1, -1, -1):
        value = load(matrix, size, a) * load(matrix, a, a)
        store(matrix, value, size, a)
        for m in range(a):
            short_loop()
            store(matrix, load(matrix, size, m) - value * load(matrix, a, m), size, m)


@inline
def _newton_direction(
    origin: Array,
    i: int,
    reference: int,
    moments: Array,
    information: Array,
    ridge: float,
    matrix: Array,
    targets: Array,
    direction: Array,
) -> None:
    """The inverse information times the gradient, for the transitions out of i."""
    n_states, n_terms = direction.shape
    n_targets = 0
    for j in range(n_states):
        for p in range(n_terms):
            short_loop()
            store(direction, 0.0, j, p)
        if load(origin, i, j, 0) > -math.inf and j != reference:
            targets[n_targets] = j
            n_targets += 1
    size = n_targets * n_terms
    for a in range(n_targets):
        j, at = targets[a], 0
        for p in range(n_terms):
            store(matrix, load(moments, i, n_states + j, p), size, a * n_terms + p)
            for q in range(p, n_terms):
                for b in range(a + 1):
                    short_loop()
                    value = _curvature(information, i, j, targets[b], at)
                    store(matrix, value, a * n_terms + p, b * n_terms + q)
                    store(matrix, value, a * n_terms + q, b * n_terms + p)
                at += 1
    _solve(matrix, size, ridge)
    for a in range(n_targets):
        for p in range(n_terms):
            short_loop()
            store(direction, load(matrix, size, a * n_terms + p), targets[a], p)


@inline
def _largest_change(direction: Array, radius: float) -> float:
    """A bound on the change in the log-odds of any two transitions, in any row."""
    largest = 0.0
    for j in range(len(direction)):
        for k in range(j):
            square = 0.0
            for p in range(1, direction.shape[1]):
                short_loop()
                difference = load(direction, j, p) - load(direction, k, p)
                square += difference * difference
            change = abs(load(direction, j, 0) - load(direction, k, 0)) + radius * math.sqrt(square)
            largest = largest if change <= largest else change
    return largest


@kernel
def _newton_steps(
    basis: Basis,
    origin: Array,
    references: Array,
    moments: Array,
    information: Array,
    prior_rows: tuple[Array, Array],
    rows: tuple[Array, Array],
    begin: int,
    end: int,
    matrix: Array,
    targets: Array,
    direction: Array,
    trial: Array,
    odds: Array,
    no_gradient: Array,
    coefs: Array,
) -> int:
    """Change `coefs[begin:end]` by a step that raises Q. `origin` is their whitened form.

    Along a step that changes no log-odds by more than R, the curvature grows by at most e^R (Bach,
    2010). So a short step needs no check, nor does the part log(1 + R) / R of a long one. For a
    better part it evaluates Q on the `rows`. If there are none, it returns that state, not `end`.
    """
    n_states, n_terms = direction.shape
    for i in range(begin, end):
        noise = 0.0
        for j in range(n_states):
            short_loop()
            noise += _ROUNDING * load(moments, i, j, 0)
        if not noise > 1e-290:
            continue
        _newton_direction(
            origin, i, references[i], moments, information, noise, matrix, targets, direction
        )
        change, linear, slope = _largest_change(direction, basis.radius), 0.0, 0.0
        for j in range(n_states):
            for p in range(n_terms):
                short_loop()
                linear += load(moments, i, j, p) * load(direction, j, p)
                slope += load(moments, i, n_states + j, p) * load(direction, j, p)
        length = 1.0
        if not change <= _SURE_CHANGE:
            if not (slope > noise and change < math.inf):
                continue
            if not len(rows[1]):
                return i
            length = safe = math.log(1 + change) / change
            tried = at_origin = best = 0.0
            for attempt in range(_MOST_TRIALS + 1):
                for j in range(n_states):
                    for p in range(n_terms):
                        short_loop()
                        store(trial, load(origin, i, j, p) + tried * load(direction, j, p), i, j, p)
                gain = tried * linear - at_origin
                for whitened, leaving in (rows, prior_rows):
                    gain -= log_normalisers(trial, i, whitened, leaving, odds, no_gradient)
                if not attempt:
                    at_origin, tried = gain, 1.0
                elif gain > (best + noise if best else _SURE_SHARE * tried * slope):
                    length, best = tried, gain
                    # A parabola gains half its slope. Where a coefficient runs off, Q gains more.
                    if tried < 1 or gain < 0.55 * slope:
                        break
                    tried *= 2
                elif best:
                    break
                else:
                    tried = math.sqrt(tried * safe)
        for j in range(n_states):
            coefs[i, j, 0] += length * direction[j, 0]
            for c in range(n_terms - 1):
                step = 0.0
                for z in range(n_terms - 1):
                    short_loop()
                    step += length * load(basis.whiten, c, z) * load(direction, j, 1 + z)
                coefs[i, j, 1 + c] += step
                coefs[i, j, 0] -= step * basis.centre[c]
    return end
