"""One exact step of the filter, for streams."""

import math

from fasthmm._kernels.forward import condition, predict
from fasthmm._kernels.semirings import LOG, SAFE_MINIMUM, SCALED, one, to_log
from fasthmm._kernels.transitions import INTO, incoming_edges, sum_over_edges
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array

LOGS, PROBABILITIES, _JOINT = range(3)  # The rows of a belief.


@kernel
def step(
    offsets: Array, sources: Array, weights: Array, belief: Array, log_densities: Array, row: int
) -> float:
    """Take the filter in `belief` one step on, and return log p(observation | earlier ones).

    `offsets`, `sources` and `weights` are the fields of a `Moves`, and `log_densities[row]` is
    log bₜ. If the result is -inf, the logs and the probabilities stay as they were.
    """
    edges, n_states = incoming_edges(offsets, sources, weights), belief.shape[1]
    logs, probabilities, joint = belief[LOGS], belief[PROBABILITIES], belief[_JOINT]
    predict(SCALED, edges, 0, 0, probabilities, joint, None)
    shift = -math.inf
    for k in range(n_states):
        if joint[k] >= SAFE_MINIMUM:
            joint[k] = math.log(joint[k])
        else:  # Terms may have underflowed, which their logarithms have not.
            joint[k] = to_log(sum_over_edges(LOG, edges, INTO, 0, 0, logs, k))
        if joint[k] > -math.inf:
            shift = max(shift, log_densities[row, k])
    if shift == -math.inf:
        return shift

    # The shift goes first, or an outlier's huge log-density would round the prediction away.
    for k in range(n_states):
        logs[k] = min(log_densities[row, k] - shift, 0.0)
    largest = to_log(condition(LOG, joint, one(LOG), logs, None, None, joint, 1.0)[0])
    total = 0.0
    for k in range(n_states):
        probabilities[k] = math.exp(joint[k] - largest)
        total += probabilities[k]
    log_total = math.log(total)
    for k in range(n_states):
        probabilities[k] /= total
        logs[k] = (joint[k] - largest) - log_total
    return shift + (largest + log_total)
