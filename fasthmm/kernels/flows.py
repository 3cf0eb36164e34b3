"""ξ along a list of edges, from the forward pass and the pull that the backward pass leaves."""

from typing import Any

from fasthmm.kernels.jit import Array, inline, kernel
from fasthmm.kernels.products import INTO, Edges, edge_weight
from fasthmm.kernels.semirings import Semiring, get, to_real
from fasthmm.kernels.vectors import (
    flush_subnormals,
    load,
    minimum,
    restore_mode,
    splat,
    store,
    total,
    where,
)

_STEPS = 16  # Few enough for their buffers to stay in the cache from edge to edge.


@inline
def _flow(
    ring: Semiring, moves: Edges, alpha: Array, pull: Array, gamma: Array, t: int, j: int, edge: int
) -> Any:
    _, sources, ids, weights = moves
    weight = edge_weight(ring, weights, t, ids[INTO, edge], None)
    flow = get(ring, alpha, t, sources[INTO, edge]) * (weight * get(ring, pull, t, j))
    # The bound matters only where huge wide exponents got rounded.
    return minimum(to_real(flow), load(gamma, t, j))


@kernel
def add_flows(
    ring: Semiring,
    moves: Edges,
    alpha: Array,
    pull: Array,
    gamma: Array,
    begin: int,
    end: int,
    counts: Array,
) -> None:
    """counts[edge] += Σ ξₜ(edge), over the lanes and the steps `begin` to `end`."""
    mode = flush_subnormals()
    offsets, _, ids, _ = moves
    for first in range(begin, end, _STEPS):
        for j in range(gamma.shape[1]):
            for edge in range(offsets[INTO, j], offsets[INTO, j + 1]):
                flows = splat(0.0)
                for t in range(first, min(first + _STEPS, end)):
                    flows += _flow(ring, moves, alpha, pull, gamma, t, j, edge)
                counts[ids[INTO, edge]] += total(flows)
    restore_mode(mode)


@kernel
def write_flows(
    ring: Semiring,
    moves: Edges,
    alpha: Array,
    pull: Array,
    gamma: Array,
    begin: int,
    end: int,
    flows: Array,
) -> None:
    """flows[t, edge, lane] = ξₜ(edge), for the steps `begin` to `end`."""
    mode = flush_subnormals()
    offsets, _, ids, _ = moves
    for t in range(begin, end):
        for j in range(gamma.shape[1]):
            for edge in range(offsets[INTO, j], offsets[INTO, j + 1]):
                flow = _flow(ring, moves, alpha, pull, gamma, t, j, edge)
                store(flows, flow, t, ids[INTO, edge])
    restore_mode(mode)


@kernel
def add_starts(gamma: Array, restarts: Array, begin: int, end: int, counts: Array) -> None:
    """counts[k] += γₜ(k) at the first step of each sequence."""
    for t in range(begin, end):
        if restarts[t]:
            for k in range(len(counts)):
                counts[k] += total(where(restarts[t], load(gamma, t, k), 0.0))
