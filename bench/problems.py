"""Seeded models, and data drawn from them, made without any of the libraries under test."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numba
import numpy as np

MIXTURES = 3
TRIALS = 20


@dataclass(frozen=True)
class Problem:
    """A model and its data. `width` counts symbols or features; `shown` cuts the data short."""

    family: str
    states: int
    lengths: tuple[int, ...]
    width: int = 1
    kind: str = "dense"
    seed: int = 0
    shown: int | None = None

    def __str__(self) -> str:
        count, shortest, longest = len(self.lengths), min(self.lengths), max(self.lengths)
        shape = f"{count}x{longest}" if shortest == longest else f"{count}x{shortest}..{longest}"
        kind = "" if self.kind == "dense" else f" {self.kind}"
        return f"{self.family}{kind} K{self.states} D{self.width} {shape}"

    @property
    def steps(self) -> int:
        return self.shown or sum(self.lengths)

    def head(self, steps: int) -> "Problem":
        return replace(self, shown=steps) if steps < self.steps else self

    def parameters(self) -> dict[str, np.ndarray]:
        """The model, under the names of the estimators' attributes."""
        return _draw(replace(self, shown=None))[0]

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """(X, lengths)."""
        ends = np.unique(np.minimum(np.cumsum(self.lengths), self.steps))
        return _draw(replace(self, shown=None))[1][: self.steps], np.diff(ends, prepend=0)


def ragged(steps: int, mean: int = 200) -> tuple[int, ...]:
    """Lengths from 1 to twice the mean that add up to at least `steps`."""
    lengths = np.random.default_rng(0).integers(1, 2 * mean, steps)
    return tuple(lengths[: np.searchsorted(np.cumsum(lengths), steps) + 1].tolist())


def affordable(states: int, most: int = 1_000_000) -> int:
    """A long length at which hmmlearn, whose step costs states², still answers soon."""
    return max(10_000, min(most, 64 * most // states**2 // 10_000 * 10_000))


@lru_cache(maxsize=2)
def _draw(problem: Problem) -> tuple[dict[str, np.ndarray], np.ndarray]:
    rng = np.random.default_rng(problem.seed)
    start, transitions = _chain(problem, rng)
    cumulative = np.vstack([transitions, start]).cumsum(axis=1)
    path = _walk(cumulative, np.array(problem.lengths), rng.random(problem.steps))
    if problem.kind == "left-to-right":  # Equal stays leave no state without data to fit.
        path = np.concatenate([np.arange(n) * problem.states // n for n in problem.lengths])
    emissions, X = _emit(problem, path, rng)
    parameters = {"startprob_": start, "transmat_": transitions, **emissions}
    return (_as_beliefs(parameters) if "variational" in problem.family else parameters), X


def _chain(problem: Problem, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    states = problem.states
    stay, start = np.eye(states), rng.dirichlet(np.full(states, 5.0))
    anywhere = rng.dirichlet(np.ones(states), states)
    leave = min(0.5, states / max(problem.lengths))
    weights = {
        "dense": stay + anywhere,
        "separated": 20 * stay + anywhere,
        "sticky": stay + 1e-3 * anywhere,
        "near-zero": stay + np.roll(stay, 1, axis=1) / 4 + 10 ** rng.uniform(-60, -2, stay.shape),
        "left-to-right": (1 - leave) * stay + leave * np.eye(states, k=1),
        "periodic": np.roll(stay, 1, axis=1),
    }[problem.kind]
    if problem.kind == "left-to-right":
        start = stay[0]
    return start, weights / weights.sum(axis=1, keepdims=True)


@numba.njit(cache=True)
def _walk(cumulative: np.ndarray, lengths: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    path, step, states = np.empty(len(uniform), np.int64), 0, cumulative.shape[1]
    for length in lengths:
        state = states  # The last row holds the start probabilities.
        for _ in range(length):
            state = min(np.searchsorted(cumulative[state], uniform[step]), states - 1)
            path[step] = state
            step += 1
    return path


def _emit(problem: Problem, path: np.ndarray, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
    family = problem.family.removeprefix("variational-")
    states, width = shape = problem.states, problem.width
    if family in ("categorical", "multinomial"):
        table = rng.dirichlet(np.full(width, 0.1 if problem.kind == "near-zero" else 1.0), states)
        if family == "multinomial":
            return {"emissionprob_": table}, rng.multinomial(TRIALS, table[path])
        cells = np.searchsorted(table.cumsum(), path + rng.random(len(path)))
        return {"emissionprob_": table}, np.clip(cells - path * width, 0, width - 1)[:, None]
    if family == "poisson":
        rates = rng.uniform(1, 20, shape)
        return {"lambdas_": rates}, rng.poisson(rates[path])
    spread = 15.0 if problem.kind == "separated" else 2 / np.sqrt(width)
    noise = rng.normal(size=(len(path), width))
    if family == "gmm":
        means = rng.normal(0, spread, (states, MIXTURES, width))
        variances = rng.uniform(0.5, 1.5, means.shape)
        source = path, rng.integers(MIXTURES, size=len(path))
        weights = np.full((states, MIXTURES), 1 / MIXTURES)
        X = means[source] + noise * np.sqrt(variances[source])
        return {"weights_": weights, "means_": means, "covars_": variances}, X
    means, variances = rng.normal(0, spread, shape), rng.uniform(0.5, 1.5, shape)
    X = means[path] + noise * np.sqrt(variances[path])
    if family == "gaussian-full":
        return {"means_": means, "covars_": variances[:, None] * np.eye(width) + 0.1}, X
    return {"means_": means, "covars_": variances}, X


def _as_beliefs(parameters: dict[str, np.ndarray], count: float = 100) -> dict[str, np.ndarray]:
    """Weak priors, and posteriors worth `count` observations of the given model."""
    beliefs = {}
    for name, value in parameters.items():
        if name == "means_":
            ones = np.ones(len(value))
            beliefs |= {"means_prior_": 0 * value, "means_posterior_": value}
            beliefs |= {"beta_prior_": ones, "beta_posterior_": count * ones}
            beliefs |= {"dof_prior_": value.shape[1] * ones, "dof_posterior_": count * ones}
        elif name == "covars_":
            beliefs |= {"scale_prior_": value, "scale_posterior_": count * value}
            beliefs |= {"covars_prior_": value, "covars_posterior_": value, "covars_": value}
        else:
            beliefs |= {f"{name}prior_": np.ones_like(value)}
            beliefs |= {f"{name}posterior_": 1 + count * value}
    return beliefs
