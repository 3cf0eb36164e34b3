"""Sums over substates: the neighbouring states of an expanded chain that users see as one."""

from fasthmm._kernels.posteriors import xi
from fasthmm._kernels.semirings import Semiring
from fasthmm._kernels.transitions import INTO, Edges
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import flush_subnormals, load, restore_mode, splat, store
from fasthmm._typing import Array


@kernel
def add_up_substates(values: Array, sums: Array) -> None:
    """Both are `[row, state, anything]`, and `values` has the substates."""
    n_substates = values.shape[1] // sums.shape[1]
    for t in range(len(sums)):
        for k in range(sums.shape[1]):
            for lane in range(sums.shape[2]):
                store(sums, 0.0, t, k, lane)
            for n in range(k * n_substates, (k + 1) * n_substates):
                for lane in range(sums.shape[2]):
                    store(sums, load(sums, t, k, lane) + load(values, t, n, lane), t, k, lane)


@kernel
def write_shared_xi(
    semiring: Semiring,
    transitions: Edges,
    alpha: Array,
    weighted_beta: Array,
    gamma: Array,
    begin: int,
    end: int,
    out: Array,
) -> None:
    """Like `posteriors.write_xi`, where many edges have one id and their ξ add up."""
    mode = flush_subnormals()
    offsets, _, ids, _ = transitions
    for t in range(begin, end):
        for place in range(out.shape[1]):
            store(out, splat(0.0), t, place)
        for j in range(gamma.shape[1]):
            for edge in range(offsets[INTO, j], offsets[INTO, j + 1]):
                value = xi(semiring, transitions, alpha, weighted_beta, gamma, t, j, edge)
                store(out, load(out, t, ids[INTO, edge]) + value, t, ids[INTO, edge])
    restore_mode(mode)
