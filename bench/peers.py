"""Cells through dynamax and pomegranate, in float64, each driven in its fastest exact way."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from dynamax.hidden_markov_model import hmm_filter, hmm_posterior_mode, hmm_smoother
from pomegranate.distributions import Categorical, Normal
from pomegranate.hmm import DenseHMM

from bench.cells import Answer, Cell, Rival
from bench.problems import Problem
from bench.timing import Call

jax.config.update("jax_enable_x64", True)
torch.set_default_dtype(torch.float64)

POMEGRANATE_STEPS = 1000  # It loops over time in Python, so one long sequence is cut short.
POMEGRANATE_CELLS = 50_000_000  # Its posteriors and EM step hold steps × states² numbers.


def _batches(problem: Problem) -> tuple[list[np.ndarray], np.ndarray]:
    """The sequences stacked by length, so that none is padded, and the order that undoes it."""
    X, lengths = problem.data()
    starts = np.cumsum(lengths) - lengths
    rows = [starts[lengths == length, None] + np.arange(length) for length in np.unique(lengths)]
    return [X[index] for index in rows], np.argsort(np.concatenate(rows, axis=None))


def _answer(operation: str, results: list[Any], order: np.ndarray) -> Answer:
    if operation == "score":
        return {"log_likelihood": sum(np.asarray(result).sum() for result in results)}
    steps = np.concatenate([np.concatenate(np.asarray(result)) for result in results])[order]
    return {"path" if operation == "viterbi" else "posteriors": steps}


def _dynamax_sequence(operation: str, model: dict[str, Any], X: jax.Array) -> Any:
    if "emissionprob_" in model:
        log_emission = jnp.log(model["emissionprob_"]).T[X[:, 0]]
    else:
        means, precision = model["means_"], 1 / model["covars_"]
        constant = (jnp.log(2 * jnp.pi / precision) + means**2 * precision).sum(axis=1)
        log_emission = X @ (means * precision).T - (X**2 @ precision.T + constant) / 2
    arguments = model["startprob_"], model["transmat_"], log_emission
    if operation == "score":
        return hmm_filter(*arguments).marginal_loglik
    if operation == "viterbi":
        return hmm_posterior_mode(*arguments)
    posterior = hmm_smoother(*arguments)
    if operation == "posteriors":
        return posterior.smoothed_probs
    return posterior.smoothed_probs, posterior.trans_probs


def _dynamax_program(operation: str, model: dict[str, Any], batches: list[jax.Array]) -> Any:
    results = [jax.vmap(partial(_dynamax_sequence, operation, model))(X) for X in batches]
    if operation != "em":
        return results
    weights = jnp.concatenate([gamma.reshape(-1, gamma.shape[2]) for gamma, _ in results])
    X = jnp.concatenate([batch.reshape(-1, batch.shape[2]) for batch in batches])
    counts = {
        "startprob_": sum(gamma[:, 0].sum(axis=0) for gamma, _ in results),
        "transmat_": sum(moves.sum(axis=0) for _, moves in results),
    }
    updated = {name: count / count.sum(axis=-1, keepdims=True) for name, count in counts.items()}
    visits = weights.sum(axis=0)[:, None]
    if "emissionprob_" in model:
        symbols = jax.ops.segment_sum(weights, X[:, 0], model["emissionprob_"].shape[1])
        return updated | {"emissionprob_": symbols.T / visits}
    means = weights.T @ X / visits
    variances = weights.T @ X**2 / visits - means**2
    return updated | {"means_": means, "covars_": variances}


def _with_full_covariances(answer: Answer) -> Answer:
    if "covars_" in answer:
        answer["covars_"] = np.array([np.diag(row) for row in np.asarray(answer["covars_"])])
    return answer


def dynamax(cell: Cell) -> tuple[Call, Cell]:
    batches, order = _batches(cell.problem)
    arguments = jax.device_put((cell.problem.parameters(), batches))
    program = jax.jit(partial(_dynamax_program, cell.operation)).lower(*arguments).compile()
    call = Call(lambda: jax.block_until_ready(program(*arguments)), read=_with_full_covariances)
    if cell.operation != "em":
        call.read = partial(_answer, cell.operation, order=order)
    return call, cell


def _pomegranate_model(problem: Problem) -> DenseHMM:
    given = {name: torch.tensor(value) for name, value in problem.parameters().items()}
    if problem.family == "categorical":
        states = [Categorical(row[None], check_data=False) for row in given["emissionprob_"]]
    else:
        pairs = zip(given["means_"], given["covars_"], strict=True)
        states = [
            Normal(mean, var, covariance_type="diag", check_data=False) for mean, var in pairs
        ]
    ends = torch.full((problem.states,), 1 / problem.states)
    return DenseHMM(states, given["transmat_"], given["startprob_"], ends, check_data=False)


def pomegranate(cell: Cell) -> tuple[Call, Cell]:
    if len(cell.problem.lengths) == 1:
        cell = cell.head(POMEGRANATE_STEPS)
    elif cell.operation in ("posteriors", "em"):
        cell = cell.head(max(POMEGRANATE_CELLS // cell.problem.states**2, POMEGRANATE_STEPS))
    problem, operation = cell.problem, cell.operation
    arrays, order = _batches(problem)
    batches, model = [torch.tensor(X) for X in arrays], _pomegranate_model(problem)

    def restore() -> None:
        nonlocal model
        model = _pomegranate_model(problem)

    def step() -> None:
        for X in batches:
            model.summarize(X)
        model.from_summaries()

    def learned(_: None) -> Answer:
        def stack(name: str) -> np.ndarray:
            return np.vstack([getattr(state, name).numpy() for state in model.distributions])

        moves = model.edges.exp().numpy()  # Its rows leave room for an end state.
        chain = {"startprob_": model.starts.exp(), "transmat_": moves / moves.sum(1, keepdims=True)}
        if problem.family == "categorical":
            return chain | {"emissionprob_": stack("probs")}
        return _with_full_covariances(chain | {"means_": stack("means"), "covars_": stack("covs")})

    if operation == "em":
        return Call(step, restore, learned), cell
    method = {
        "score": lambda X: model.log_probability(X) + np.log(problem.states),  # Less the ending.
        "viterbi": model.viterbi,
        "posteriors": model.predict_proba,
    }[operation]
    read = partial(_answer, operation, order=order)
    return Call(lambda: [method(X) for X in batches], read=read), cell


PEERS: dict[str, Rival] = {"dynamax": dynamax, "pomegranate": pomegranate}
