"""One exact step of the filter, for streams."""

import math

from fasthmm.kernels.jit import Array, kernel
from fasthmm.kernels.semirings import SAFE_MASS

LOGS, PROBABILITIES, _JOINT = range(3)  # The rows of a belief.


@kernel
def step(
    offsets: Array, sources: Array, weights: Array, belief: Array, log_densities: Array, row: int
) -> float:
    """Move `belief` on by `log_densities[row]`, and return log p(observation | earlier ones).

    If that is -inf, the logs and the probabilities stay as they were.
    """
    n_states, shift = belief.shape[1], -math.inf
    for state in range(n_states):
        first, last, total, largest = offsets[state], offsets[state + 1], 0.0, 0.0
        for edge in range(first, last):
            total += belief[PROBABILITIES, sources[edge]] * weights[0, edge]
        if total < SAFE_MASS:
            total, largest = 0.0, -math.inf
            for edge in range(first, last):
                if belief[LOGS, sources[edge]] == -math.inf or weights[0, edge] == 0.0:
                    continue
                term = belief[LOGS, sources[edge]] + math.log(weights[0, edge])
                smaller = math.exp(-abs(term - largest))
                total = total * smaller + 1.0 if term > largest else total + smaller
                largest = max(largest, term)
        belief[_JOINT, state] = largest + math.log(total) if total > 0.0 else -math.inf
        if total > 0.0:
            shift = max(shift, log_densities[row, state])
    if shift == -math.inf:
        return shift

    # The shift goes first, or an outlier's huge log-density would round the prediction away.
    largest, total = -math.inf, 0.0
    for state in range(n_states):
        if belief[_JOINT, state] > -math.inf:
            belief[_JOINT, state] += log_densities[row, state] - shift
        largest = max(largest, belief[_JOINT, state])
    for state in range(n_states):
        belief[PROBABILITIES, state] = math.exp(belief[_JOINT, state] - largest)
        total += belief[PROBABILITIES, state]
    log_total = math.log(total)
    for state in range(n_states):
        belief[PROBABILITIES, state] /= total
        belief[LOGS, state] = (belief[_JOINT, state] - largest) - log_total
    return shift + (largest + log_total)
