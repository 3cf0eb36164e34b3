"""The multinomial logistic regression behind `Logit`: its matrices, statistics and M-step.

Q(θ) = Σₜ Σ ξₜ(i, j) log Aₜ(i, j) is concave, and a sum of one term for each state i. The E-step
sums its gradient and information, from which the M-step takes one step of Newton's method (the
EM gradient algorithm; Lange, 1995).

`coefs[i, j]` is an intercept and then a slope for each covariate. An intercept of -inf marks an
impossible transition. Covariates are `[step, covariate, lane]`.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from fasthmm import _engine as engine
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._engine.problem import Smoothed
from fasthmm._kernels.semirings import SCALED
from fasthmm._simd import recordable
from fasthmm._simd.elementary import exp, log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.outer import add_outer_products
from fasthmm._simd.vectors import (
    LANES,
    flush_subnormals,
    lanes_where,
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
from fasthmm.transitions._descent import descend

_HUGE = 1e300  # Logits are held within it, so that an overflow cannot lead to NaN.
_LARGE_LOGIT = 10.0
_MOST_COUPLED = (
    48  # States. The whole information has K³ / 2 blocks, so with more L-BFGS takes over.
)
_FLAT = 2e-7  # A whitened slope below this promises a gain that is lost in rounding.
_STEPS = 512 // LANES  # Whose products stay in the cache.
_ROUNDING = 1e-13  # Of Q and of the information, for each expected transition.
# A step that changes no log-odds by more than this is sure to gain this share of its slope.
_SURE_CHANGE, _SURE_SHARE = 0.9, 0.3
_MOST_TRIALS = 6


class Basis(NamedTuple):
    """Coordinates in which covariates have no unit: mean 0, variance 1 and no correlation.

    A direction in which they vary only by rounding is zero in both matrices, and gets no slope.
    """

    centre: Array
    whiten: Array  # z = (x - centre) @ whiten
    restore: Array  # x - centre = restore @ z
    radius: float  # The largest |z| of any row.

    @classmethod
    def of(cls, covariates: Array) -> "Basis":
        columns = covariates.T.copy()
        low, high = columns.min(axis=1), columns.max(axis=1)
        varies = high - low > 1e-14 * np.abs(high)
        span = np.where(varies, high - low, 1.0)
        columns -= low[:, None]
        columns *= (varies / span)[:, None]  # Now squares neither overflow nor vanish.
        mean = columns.mean(axis=1)
        columns -= mean[:, None]
        covariance = np.einsum("at,bt->ab", columns, columns) / len(covariates)
        variances, axes = np.linalg.eigh(covariance)
        kept = variances > 1e-14 * variances[-1]
        axes, deviations = axes * kept * varies[:, None], np.sqrt(np.where(kept, variances, 1.0))
        whitened = np.einsum("ct,cz->zt", columns, axes / deviations)
        radius = math.sqrt(np.einsum("zt,zt->t", whitened, whitened).max())
        span = span[:, None]
        whiten, restore = (
            np.ascontiguousarray(each)
            for each in (axes / deviations / span, axes * deviations * span)
        )
        return cls(low + mean * span[:, 0], whiten, restore, radius)

    @property
    def varying(self) -> Array:
        """Which coordinates the covariates span."""
        return np.asarray(self.whiten.any(axis=0))

    def plain_gradient(self, gradient: Array) -> Array:
        """Turn a gradient by the whitened coefficients into one by the user's, in place."""
        slopes = np.einsum("ijz,cz->ijc", gradient[..., 1:], self.restore)
        gradient[..., 1:] = slopes + gradient[..., :1] * self.centre
        return gradient

    def whitened(self, coefs: Array) -> Array:
        """The coefficients that give the same logits from z."""
        _whiten_coefs(self.centre, self.restore, coefs, out := np.empty(coefs.shape))
        return out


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
def _logits(coefs: Array, covariates: Array, t: int, i: int, out: Array, at: int) -> Any:
    """Store the logits of the transitions out of i from `out[at]` on, and return the largest."""
    top = splat(-_HUGE)
    for j in range(len(coefs)):
        short_loop()
        intercept = load(coefs, i, j, 0)
        logit = splat(intercept)
        if intercept > -math.inf and i != j:
            for c in range(covariates.shape[1]):
                short_loop()
                logit += load(covariates, t, c) * load(coefs, i, j, c + 1)
            logit = minimum(maximum(logit, -_HUGE), _HUGE)
        store(out, logit, at + j)
        top = maximum(logit, top)
    # Odds against staying need no rescaling unless they are large, which spares an exponential.
    return where(top < _LARGE_LOGIT, 0.0, top) if load(coefs, i, i, 0) == 0 else top


@inline
def _odds(logit: Any) -> Any:
    return exp(logit) if lanes_where(abs(logit) > 0.0) else splat(1.0)


@kernel
def fill_matrices(coefs: Array, covariates: Array, in_logs: bool, out: Array) -> None:
    """out[t, i K + j] = P(j | i, covariates[t]), or its logarithm."""
    mode = flush_subnormals()
    n_states = len(coefs)
    for t in range(len(out)):
        matrix = out[t]
        for i in range(n_states):
            row = range(i * n_states, (i + 1) * n_states)
            top, row_sum = _logits(coefs, covariates, t, i, matrix, i * n_states), splat(0.0)
            for edge in row:
                logit = load(matrix, edge) - top
                odds = _odds(logit)
                store(matrix, logit if in_logs else odds, edge)
                row_sum += odds
            norm = log(row_sum) if in_logs else 1.0 / row_sum
            for edge in row:
                short_loop()
                value = load(matrix, edge)
                store(matrix, value - norm if in_logs else value * norm, edge)
    restore_mode(mode)


class Departures:
    """For each row, its whitened covariates and the expected transitions into it out of each state.

    No sum of fixed size gives Q far from the E-step's coefficients, so the rows are kept, in
    blocks of `[step, column, lane]`.
    """

    def __init__(self) -> None:
        self.blocks: list[tuple[Array, Array]] = []

    def __iadd__(self, other: "Departures") -> Self:
        self.blocks += other.blocks
        return self

    def __imul__(self, weight: float) -> Self:
        for _, leaving in self.blocks:
            recordable.scale(leaving, weight)
        return self


class LogitMatrices(Likelihoods):
    """The matrices of a `LogitChain`."""

    def __init__(self, coefs: Array, covariates: Array) -> None:
        self.coefs, self.covariates = coefs, covariates
        self.width = covariates.shape[1]
        self.cost = len(coefs) ** 2 * (0.5 + 0.1 * self.width)

    def read(self, window: Window) -> Array:
        return window.gather(self.covariates)

    def probability(self, window: Window, observed: Array, out: Array) -> bool:
        self._fill(window, observed, False, out)
        return True

    def log_density(self, window: Window, observed: Array, out: Array) -> None:
        self._fill(window, observed, True, out)

    def _fill(self, window: Window, observed: Array, in_logs: bool, out: Array) -> None:
        for begin, end in window.slices(self.cost, 0, window.n_steps):
            fill_matrices(self.coefs, observed[begin:end], in_logs, out[begin:end])


class LogitChain(engine.VaryingChain):
    """Its statistics are sums over rows, with u = (1, z) and w = Σⱼ ξ(i, j).

    - "moments": `[i, j]` is Σ ξ(i, j) u, and `[i, K + j]` the gradient, Σ (ξ(i, j) - w A(i, j)) u.
    - "information": `[i, pair]` is Σ w A(i, j) A(i, k) u uᵀ for each pair k < j, as a packed
      triangle. With many states `[i, j]` has A(i, j) (1 - A(i, j)) in place of the product.
    - "departures": the rows' z and w.
    """

    def __init__(self, coefs: Array, covariates: Array, basis: Basis | None) -> None:
        """Only an E-step needs the `basis`."""
        super().__init__(len(coefs), LogitMatrices(coefs, covariates))
        self.coefs, self.basis, (n_states, _, n_terms) = coefs, basis, coefs.shape
        n_blocks = n_states * (n_states - 1) // 2 if n_states <= _MOST_COUPLED else n_states
        self._shapes = {
            "moments": (n_states, 2 * n_states, n_terms),
            "information": (n_states, n_blocks, n_terms * (n_terms + 1) // 2),
        }

    def n_statistics(self) -> int:
        return sum(map(math.prod, self._shapes.values()))

    def new_counts(self, semiring: Any) -> Statistics:
        sums = {name: recordable.zeros(shape) for name, shape in self._shapes.items()}
        return {**sums, "departures": Departures()}

    def count(self, smoothed: Smoothed, counts: Statistics) -> None:
        assert self.basis is not None
        window, covariates = smoothed.window, smoothed.covariates
        chances: Any = smoothed.transitions[-1]  # In scaled numbers they are the probabilities.
        if smoothed.semiring is not SCALED:
            self.matrices.probability(window, covariates, chances := window.buffer(self.n_edges))
        xi, cost = self.xi(smoothed), 0.1 * counts["information"].size
        for steps in window.slices(cost, window.begin, window.end):
            own = slice(*steps)
            _add_rows(self.basis, covariates[own], chances[own], xi[own], counts, window.take)


def _add_rows(
    basis: Basis, covariates: Array, chances: Array, xi: Array, sums: Statistics, take: Any
) -> None:
    """Add rows to a `LogitChain`'s statistics. `take` gives scratch memory of any shape."""
    moments, information = sums["moments"], sums["information"]
    rows = np.empty(covariates.shape), np.empty((len(xi), len(moments), LANES))
    products = take(_STEPS, information.shape[2], LANES)
    weights = take(_STEPS, max(moments.shape[1], information.shape[1]), LANES)
    inputs = basis.centre, basis.whiten, covariates, chances, xi
    _add_statistics(*inputs, products, weights, *rows, moments, information)
    sums["departures"].blocks.append(rows)


@kernel
def _add_statistics(
    centre: Array,
    whiten: Array,
    covariates: Array,
    chances: Array,
    xi: Array,
    products: Array,
    weights: Array,
    whitened: Array,
    leaving: Array,
    moments: Array,
    information: Array,
) -> None:
    """Fill `whitened` and `leaving`, and add to the sums. `products` and `weights` are scratch."""
    mode = flush_subnormals()
    n_states, width = len(moments), len(centre)
    for first in range(0, len(xi), _STEPS):
        n_steps = _STEPS if first + _STEPS < len(xi) else len(xi) - first
        for t in range(n_steps):  # The upper triangle of u uᵀ by rows, which begins with u.
            store(products, splat(1.0), t, 0)
            for p in range(width):
                z = splat(0.0)
                for c in range(width):
                    short_loop()
                    z += (load(covariates, first + t, c) - load(centre, c)) * load(whiten, c, p)
                store(whitened, z, first + t, p)
                store(products, z, t, 1 + p)
            at = 1 + width
            for p in range(1, 1 + width):
                for q in range(p, 1 + width):
                    short_loop()
                    store(products, load(products, t, p) * load(products, t, q), t, at)
                    at += 1
        for i in range(n_states):
            row = i * n_states
            for t in range(n_steps):
                weight = splat(0.0)
                for j in range(n_states):
                    short_loop()
                    weight += load(xi, first + t, row + j)
                store(leaving, weight, first + t, i)
                for j in range(n_states):
                    short_loop()
                    seen = load(xi, first + t, row + j)
                    store(weights, seen, t, j)
                    store(
                        weights, seen - weight * load(chances, first + t, row + j), t, n_states + j
                    )
            add_outer_products(weights, products, 0, n_steps, moments[i])
            for t in range(n_steps):
                at = 0
                for j in range(n_states):
                    chance = load(chances, first + t, row + j)
                    expected = load(leaving, first + t, i) * chance
                    if n_states > _MOST_COUPLED:
                        store(weights, expected * (1.0 - chance), t, j)
                        continue
                    for k in range(j):
                        short_loop()
                        store(weights, expected * load(chances, first + t, row + k), t, at)
                        at += 1
            add_outer_products(weights, products, 0, n_steps, information[i])
    restore_mode(mode)


class Regression:
    """Q for the statistics of a `LogitChain`, near or far from the coefficients `coefs`."""

    def __init__(self, coefs: Array, basis: Basis, sums: Statistics, extra: Array | None) -> None:
        """A prior's `extra` transitions count as seen at the mean covariates."""
        self.basis, self.origin = basis, basis.whitened(coefs)
        self.moments, self.information = sums["moments"], sums["information"]
        self.blocks: list[Any] = sums["departures"].blocks
        self.prior_rows = _NO_ROWS
        if extra is not None:
            self.moments, self.information = map(recordable.copy, (self.moments, self.information))
            own: Statistics = {"moments": self.moments, "information": self.information}
            own["departures"] = Departures()
            centre, xi = np.empty((1, len(basis.centre), LANES)), np.zeros((1, extra.size, LANES))
            centre[0], xi[0, :, 0] = basis.centre[:, None], extra.ravel()
            fill_matrices(coefs, centre, False, chances := np.empty(xi.shape))
            _add_rows(basis, centre, chances, xi, own, lambda *shape: np.empty(shape))
            (self.prior_rows,) = own["departures"].blocks

    def _evaluate(self, whitened: Array) -> tuple[float, Array]:
        """Q and its gradient, in the basis's terms."""
        n_states = len(whitened)
        seen, odds = self.moments[:, :n_states], np.empty((n_states, LANES))
        expected = np.zeros((*seen.shape, LANES))
        value = (seen * np.where(seen == 0, 0.0, whitened)).sum()
        for rows in (*self.blocks, self.prior_rows):
            for i in range(n_states if len(rows[1]) else 0):
                value -= _log_normalisers(whitened, i, *rows, odds, expected[i])
        return float(value), seen - expected.sum(axis=-1)

    def q_function(self) -> tuple[float, Array]:
        """Q and its gradient at `coefs`, which need not be those of the E-step."""
        value, gradient = self._evaluate(self.origin)
        return value, self.basis.plain_gradient(gradient)

    def _curvatures(self) -> Array:
        """The `(K, K, terms, terms)` information within each transition's own coefficients."""
        (n_states, _, n_terms), packed = self.origin.shape, self.information
        if n_states <= _MOST_COUPLED:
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
        bends, axes = np.linalg.eigh(self._curvatures()[free] / size)
        # The ridge keeps a first step near one logit, and steps that the data leave open small.
        ridge = np.sqrt(np.square(slope).sum(axis=1, keepdims=True)) + 1e-10 * bends[:, -1:] + 1e-16
        axes /= np.sqrt(np.abs(bends) + ridge)[:, None, :]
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
        if n_states > _MOST_COUPLED:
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
        bends, axes = np.linalg.eigh(self._curvatures()[..., terms, :][..., terms])
        sizes = abs(np.einsum("imp,ijpq->ijmq", coefs, axes)).max(axis=2)
        return np.asarray(
            possible & (bends * np.maximum(sizes, _LARGE_LOGIT) ** 2 < 1).any(axis=-1)
        )


_NO_ROWS: tuple[Array, Array] = np.empty((0, 0, LANES)), np.empty((0, 0, LANES))


@kernel
def _log_normalisers(
    coefs: Array, i: int, whitened: Array, leaving: Array, odds: Array, gradient: Array
) -> float:
    """Σ leaving[t, i] log Σⱼ exp(logit). `odds` is `(K, lanes)` scratch.

    Unless it is empty, `gradient[j, term]` takes the gradient in `coefs[i]`, lane by lane.
    """
    mode = flush_subnormals()
    value = splat(0.0)
    for t in range(len(leaving)):
        top, row_sum = _logits(coefs, whitened, t, i, odds, 0), splat(0.0)
        for j in range(len(coefs)):
            one = _odds(load(odds, j) - top)
            store(odds, one, j)
            row_sum += one
        weight = load(leaving, t, i)
        value += weight * (top + log(row_sum))
        for j in range(len(gradient)):
            expected = weight * load(odds, j) / row_sum
            for p in range(gradient.shape[1]):
                short_loop()
                term = expected * load(whitened, t, p - 1) if p else expected
                store(gradient, load(gradient, j, p) + term, j, p)
    restore_mode(mode)
    return total(value)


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
                    gain -= _log_normalisers(trial, i, whitened, leaving, odds, no_gradient)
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
