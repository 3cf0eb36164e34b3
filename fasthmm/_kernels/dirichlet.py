"""The M-step of every probability vector."""

from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import load, maximum, store
from fasthmm._typing import Array

NO_WEIGHT = 1e-280  # An expected count below this is what underflow left, not evidence.


@inline
def _mode(
    counts: Array, prior: Array, i: int, stride: int, prior_share: float, old: Array
) -> float:
    mode = load(counts, i) + prior_share * (load(prior, i * stride) - 1)
    return maximum(mode, 0.0) if load(old, i) > 0 else 0.0


@kernel
def dirichlet_modes(counts: Array, prior: Array, offsets: Array, width: int, modes: Array) -> None:
    """modes ∝ max(counts + prior - 1, 0) within each row: of `width`, unless there are `offsets`.

    Zeros of `modes` stay zero. A row that the prior would empty takes its plain counts, and one
    without counts keeps its value. `prior` has one entry, or one for each count.
    """
    stride = min(len(prior) - 1, 1)
    for row in range(len(offsets) - 1 if len(offsets) else len(modes) // width):
        begin, end = (
            (offsets[row], offsets[row + 1]) if len(offsets) else (row * width, (row + 1) * width)
        )
        for prior_share in (1.0, 0.0):
            total = 0.0
            for i in range(begin, end):
                total += _mode(counts, prior, i, stride, prior_share, modes)
            if total > NO_WEIGHT:
                for i in range(begin, end):
                    store(modes, _mode(counts, prior, i, stride, prior_share, modes) / total, i)
                break


@kernel
def posterior_exponents(
    counts: Array, prior: Array, offsets: Array, old: Array, out: Array
) -> None:
    """Like `dirichlet_modes`, before it divides by the sum of each row."""
    stride = 1 if len(prior) > 1 else 0
    for row in range(len(offsets) - 1):
        for prior_share in (1.0, 0.0):
            total = 0.0
            for i in range(offsets[row], offsets[row + 1]):
                out[i] = _mode(counts, prior, i, stride, prior_share, old)
                total += out[i]
            if total > 0:
                break
