"""Running sums along sequences, in the rows' own order."""

import math

from fasthmm.kernels.jit import Array, kernel


@kernel
def add_earlier_evidence(log_evidence: Array, bounds: Array, table: Array) -> float:
    """table[t] += the sum of `log_evidence` over the earlier steps of the same sequence.

    Returns the largest term.
    """
    largest = -math.inf
    for sequence in range(len(bounds) - 1):
        earlier = lost = 0.0
        for t in range(bounds[sequence], bounds[sequence + 1]):
            for k in range(table.shape[1]):
                table[t, k] += earlier + lost
            term = log_evidence[t, 0]
            total, largest = earlier + term, max(largest, term)
            if total > -math.inf:  # Keep what rounding drops, or it would grow with the length.
                lost += (earlier - total) + term
            earlier = total
    return largest
