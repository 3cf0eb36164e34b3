"""Random draws from discrete distributions, given uniform numbers in [0, 1).

Distributions are the rows of a compressed matrix: row i is `offsets[i]` to `offsets[i + 1]`.
"""

from fasthmm._simd.jit import inline, kernel
from fasthmm._typing import Array


@kernel
def accumulate_rows(offsets: Array, probabilities: Array, cumulative: Array) -> None:
    for row in range(len(offsets) - 1):
        total = 0.0
        for i in range(offsets[row], offsets[row + 1]):
            total += probabilities[i]
            cumulative[i] = total
        for i in range(offsets[row], offsets[row + 1]):
            cumulative[i] /= total  # Ends at exactly 1, so no draw lands on a last zero.


@inline
def _draw(offsets: Array, cumulative: Array, row: int, uniform: float) -> int:
    entry, remaining = offsets[row], offsets[row + 1] - offsets[row]
    while remaining > 1:
        half = remaining // 2
        entry += half * (cumulative[entry + half - 1] <= uniform)
        remaining -= half
    return entry


@kernel
def draw_from_rows(
    offsets: Array, cumulative: Array, rows: Array, uniforms: Array, out: Array
) -> None:
    """out[t] is a position within row `rows[t]`."""
    for t in range(len(out)):
        out[t] = _draw(offsets, cumulative, rows[t], uniforms[t]) - offsets[rows[t]]


@kernel
def walk(offsets: Array, targets: Array, cumulative: Array, uniforms: Array, path: Array) -> None:
    """Continue a Markov chain from `path[0]`. Empty `targets` stand for a dense matrix."""
    state = path[0]
    for t in range(1, len(path)):
        entry = _draw(offsets, cumulative, state, uniforms[t])
        path[t] = state = targets[entry] if len(targets) else entry - offsets[state]
