"""The matrices of `Logit`, and the statistics that its E-step sums.

`coefs[i, j]` is an intercept and then a slope for each covariate. An intercept of -inf marks an
impossible transition. Covariates are `[step, covariate, lane]`.
"""

import math
from typing import Any

import numpy as np

from fasthmm._engine import Statistics
from fasthmm._engine.problem import Smoothed
from fasthmm._model.basis import Basis
from fasthmm._model.kept_rows import KeptRows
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
from fasthmm.transitions._by_row import RowChain, RowMatrices

_HUGE = 1e300  # Logits are held within it, so that an overflow cannot lead to NaN.
LARGE_LOGIT = 10.0
MOST_COUPLED = 48  # States. The whole information has K³ / 2 blocks, so with more L-BFGS serves.
_STEPS = 512 // LANES  # Whose products stay in the cache.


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
    return where(top < LARGE_LOGIT, 0.0, top) if load(coefs, i, i, 0) == 0 else top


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


class LogitMatrices(RowMatrices):
    def __init__(self, coefs: Array, covariates: Array) -> None:
        super().__init__(len(coefs), covariates, 0.5 + 0.1 * covariates.shape[1])
        self.coefs = coefs

    def fill(self, inputs: Array, in_logs: bool, scratch: tuple[Array, ...], out: Array) -> None:
        fill_matrices(self.coefs, inputs, in_logs, out)


class LogitChain(RowChain):
    """Its statistics are sums over rows, with u = (1, z) and w = Σⱼ ξ(i, j).

    - "moments": `[i, j]` is Σ ξ(i, j) u, and `[i, K + j]` the gradient, Σ (ξ(i, j) - w A(i, j)) u.
    - "information": `[i, pair]` is Σ w A(i, j) A(i, k) u uᵀ for each pair k < j, as a packed
      triangle. With many states `[i, j]` has A(i, j) (1 - A(i, j)) in place of the product.
    - "departures": the rows' z and w, as `[step, column, lane]`. No sum of fixed size gives Q far
      from the E-step's coefficients.
    """

    def __init__(self, coefs: Array, covariates: Array, basis: Basis | None) -> None:
        """Only an E-step needs the `basis`."""
        super().__init__(len(coefs), LogitMatrices(coefs, covariates))
        self.coefs, self.basis, (n_states, _, n_terms) = coefs, basis, coefs.shape
        n_blocks = n_states * (n_states - 1) // 2 if n_states <= MOST_COUPLED else n_states
        self._shapes = {
            "moments": (n_states, 2 * n_states, n_terms),
            "information": (n_states, n_blocks, n_terms * (n_terms + 1) // 2),
        }

    def n_statistics(self) -> int:
        return sum(map(math.prod, self._shapes.values()))

    def new_counts(self, semiring: Any) -> Statistics:
        sums = {name: recordable.zeros(shape) for name, shape in self._shapes.items()}
        return {**sums, "departures": KeptRows()}

    def count(self, smoothed: Smoothed, counts: Statistics) -> None:
        assert self.basis is not None
        window, covariates = smoothed.window, smoothed.covariates
        matrices = self.probabilities(smoothed)
        xi, cost = self.xi(smoothed), 0.1 * counts["information"].size
        for steps in window.slices(cost, window.begin, window.end):
            own = slice(*steps)
            add_rows(self.basis, covariates[own], matrices[own], xi[own], counts, window.take)


def add_rows(
    basis: Basis, covariates: Array, matrices: Array, xi: Array, sums: Statistics, take: Any
) -> None:
    """Add rows to a `LogitChain`'s statistics. `take` gives scratch memory of any shape."""
    moments, information = sums["moments"], sums["information"]
    rows = np.empty(covariates.shape), np.empty((len(xi), len(moments), LANES))
    products = take(_STEPS, information.shape[2], LANES)
    weights = take(_STEPS, max(moments.shape[1], information.shape[1]), LANES)
    inputs = basis.centre, basis.whiten, covariates, matrices, xi
    _add_statistics(*inputs, products, weights, *rows, moments, information)
    sums["departures"].blocks.append(rows)


@kernel
def _add_statistics(
    centre: Array,
    whiten: Array,
    covariates: Array,
    matrices: Array,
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
                        weights, seen - weight * load(matrices, first + t, row + j), t, n_states + j
                    )
            add_outer_products(weights, products, 0, n_steps, moments[i])
            for t in range(n_steps):
                at = 0
                for j in range(n_states):
                    probability = load(matrices, first + t, row + j)
                    expected = load(leaving, first + t, i) * probability
                    if n_states > MOST_COUPLED:
                        store(weights, expected * (1.0 - probability), t, j)
                        continue
                    for k in range(j):
                        short_loop()
                        store(weights, expected * load(matrices, first + t, row + k), t, at)
                        at += 1
            add_outer_products(weights, products, 0, n_steps, information[i])
    restore_mode(mode)


@kernel
def log_normalisers(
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
