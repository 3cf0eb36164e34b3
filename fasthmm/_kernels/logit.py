"""Transition probabilities as a multinomial logit of covariates, a window at a time.

`coefs[i, j]` is an intercept and then a slope for each covariate. An intercept of -inf marks an
impossible transition. Covariates are `[step, covariate, lane]`.
"""

import math
from typing import Any

from fasthmm._simd.elementary import exp, log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import (
    flush_subnormals,
    load,
    maximum,
    minimum,
    restore_mode,
    splat,
    store,
    total,
)
from fasthmm._typing import Array

_HUGE = 1e300  # Logits are held within it, so that an overflow cannot lead to NaN.


@inline
def _logits(coefs: Array, covariates: Array, t: int, i: int, out: Array, at: int) -> Any:
    """Store the logits of the transitions out of i from `out[at]` on, and return the largest."""
    top = splat(-_HUGE)
    for j in range(len(coefs)):
        logit = splat(coefs[i, j, 0])
        if coefs[i, j, 0] > -math.inf:
            for c in range(covariates.shape[1]):
                logit += load(covariates, t, c) * coefs[i, j, c + 1]
            logit = minimum(maximum(logit, -_HUGE), _HUGE)
        store(out, logit, at + j)
        top = maximum(logit, top)
    return top


@kernel
def fill_moves(coefs: Array, covariates: Array, in_logs: bool, out: Array) -> None:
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
                odds = exp(logit)
                store(matrix, logit if in_logs else odds, edge)
                row_sum += odds
            norm = log(row_sum) if in_logs else 1.0 / row_sum
            for edge in row:
                value = load(matrix, edge)
                store(matrix, value - norm if in_logs else value * norm, edge)
    restore_mode(mode)


@inline
def _term(covariates: Array, t: int, p: int) -> Any:
    return load(covariates, t, p - 1) if p else splat(1.0)


@kernel
def add_moments(covariates: Array, xi: Array, leaving: Array, moments: Array) -> None:
    """moments[i, j] += Σ ξₜ(i, j) (1, covariates[t]), and leaving[t, i] = Σⱼ ξₜ(i, j)."""
    n_states, _, n_terms = moments.shape
    for t in range(len(xi)):
        for i in range(n_states):
            row_sum = splat(0.0)
            for j in range(n_states):
                row_sum += load(xi, t, i * n_states + j)
            store(leaving, row_sum, t, i)
    for i in range(n_states):
        for j in range(n_states):
            for p in range(n_terms):
                sums = splat(0.0)
                for t in range(len(xi)):
                    sums += load(xi, t, i * n_states + j) * _term(covariates, t, p)
                moments[i, j, p] += total(sums)


@kernel
def add_expected(
    coefs: Array, covariates: Array, leaving: Array, odds: Array, moments: Array, curvature: Array
) -> float:
    """Σ leaving[t, i] log Σⱼ exp(logit), with its derivatives added up lane by lane.

    `moments[i, j, p]` takes the first. Unless it is empty, `curvature[i, j, p, q]` takes the
    second within each edge, for q ≤ p. `odds` is `(K, lanes)` scratch.
    """
    mode = flush_subnormals()
    n_states, _, n_terms = coefs.shape
    value = splat(0.0)
    for t in range(len(leaving)):
        for i in range(n_states):
            top, row_sum = _logits(coefs, covariates, t, i, odds, 0), splat(0.0)
            for j in range(n_states):
                one = exp(load(odds, j) - top)
                store(odds, one, j)
                row_sum += one
            weight, norm = load(leaving, t, i), 1.0 / row_sum
            value += weight * (top + log(row_sum))
            for j in range(n_states):
                if i == j:  # Staying has no free coefficients.
                    continue
                chance = load(odds, j) * norm
                for p in range(n_terms):
                    count = weight * chance * _term(covariates, t, p)
                    store(moments, load(moments, i, j, p) + count, i, j, p)
                    for q in range(p + 1 if len(curvature) else 0):
                        bend = count * (1.0 - chance) * _term(covariates, t, q)
                        store(curvature, load(curvature, i, j, p, q) + bend, i, j, p, q)
    restore_mode(mode)
    return total(value)


@kernel
def walk(matrices: Array, uniforms: Array, path: Array) -> None:
    """Continue a chain from `path[0]`, with `matrices[t]` for the edge into `path[t + 1]`."""
    for t in range(len(matrices)):
        left = uniforms[t]
        for j in range(matrices.shape[2]):
            chance = matrices[t, path[t], j]
            if chance > 0 and left >= 0:
                path[t + 1] = j
            left -= chance
