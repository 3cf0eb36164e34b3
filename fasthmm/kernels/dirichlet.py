"""The M-step of every probability vector."""

from fasthmm.kernels.jit import Array, kernel

NO_WEIGHT = 1e-280  # An expected count below this is what underflow left, not evidence.


@kernel
def dirichlet_modes(old: Array, counts: Array, prior: Array, offsets: Array, new: Array) -> None:
    """new ∝ max(counts + prior - 1, 0) within each row `offsets[i]` to `offsets[i + 1]`.

    Zeros of `old` stay zero. A row that the prior would empty takes its plain counts, and one
    without counts keeps its value. `prior` has one entry, or one for each count.
    """
    stride = min(len(prior) - 1, 1)
    for row in range(len(offsets) - 1):
        entries = range(offsets[row], offsets[row + 1])
        for prior_share in (1.0, 0.0):
            total = 0.0
            for i in entries:
                mode = counts[i] + prior_share * (prior[i * stride] - 1)
                new[i] = mode if mode > 0 and old[i] > 0 else 0.0
                total += new[i]
            if total > NO_WEIGHT:
                break
        for i in entries:
            new[i] = new[i] / total if total > NO_WEIGHT else old[i]
