"""The posteriors and the best path of checked observations."""

import math
from typing import Any

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._model.labels import Labelled
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array

DECODER_ALGORITHMS = frozenset({"viterbi", "map"})


def smooth(model: Model, observed: Observations, out: Any) -> tuple[float, Array]:
    """The log-likelihood and the posteriors, which are written into `out` unless that is None."""
    shape = (observed.n_rows, model.n_states)
    posteriors = (
        _new_result(shape, np.float64) if out is None else _checked_out(out, shape, None, observed)
    )
    problem = observed.problem(model)
    log_likelihood = observed.possible(problem, engine.smooth(problem, posteriors))
    return observed.total(log_likelihood), posteriors if out is None else out


def decode(
    model: Model, observed: Observations, algorithm: str, out: Any, *, scored: bool
) -> tuple[float, Array]:
    """log p(X, path), or NaN unless `scored`, and the path."""
    if not isinstance(algorithm, str) or algorithm not in DECODER_ALGORITHMS:
        raise ValueError(f"algorithm must be 'viterbi' or 'map', but is {algorithm!r}")
    problem, shape = observed.problem(model), (observed.n_rows,)
    if out is None:
        out = path = _new_result(shape, np.int64)
    else:
        path = _checked_out(out, shape, model.n_states, observed)
    if algorithm == "viterbi":
        log_probs = observed.possible(problem, engine.decode(problem, path))
        return observed.total(log_probs) if scored else np.nan, out
    observed.possible(problem, engine.smooth(problem, path=path))
    if not scored:
        return np.nan, out
    labelled = Labelled(problem.likelihoods, path, problem.chain.n_substates)
    on_path = problem._replace(likelihoods=labelled)
    return observed.total(observed.by_sequence(engine.score(on_path))), out


def _new_result(shape: tuple[int, ...], dtype: type) -> Array:
    try:
        return np.empty(shape, dtype)
    except MemoryError:
        raise MemoryError(
            f"the result, of shape {shape}, would take {8 * math.prod(shape) / 2**30:,.1f} GiB. "
            "Pass out=, which may be a memory map or, for a path, of a narrow integer type"
        ) from None


def _checked_out(
    out: Any, shape: tuple[int, ...], n_states: int | None, observed: Observations
) -> Array:
    """`out` as a plain array: for a path if `n_states` is given, and otherwise for posteriors."""
    if not isinstance(out, np.ndarray) or not (out.flags.behaved and out.dtype.isnative):
        raise ValueError("out must be a writable, aligned NumPy array in native byte order")
    checks.require_shape(out, "out", shape, "(rows of X,)" if n_states else "(rows of X, states)")
    if n_states is None and out.dtype != np.float64:
        raise ValueError(f"out must have dtype float64, but has {out.dtype}")
    if n_states and (out.dtype.kind not in "iu" or np.iinfo(out.dtype).max < n_states - 1):
        raise ValueError(f"out must have an integer dtype for {n_states} states, not {out.dtype}")
    if np.may_share_memory(out, observed.data.values):
        raise ValueError("out must not share memory with X")
    return np.asarray(out)
