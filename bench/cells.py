"""A cell is a problem and an operation. Its answers are checked before its times count."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from bench.problems import MIXTURES, TRIALS, Problem
from bench.timing import ROUNDS, Call, best_times

Answer = dict[str, Any]
Row = dict[str, Any]

OPERATIONS = ("score", "viterbi", "posteriors", "em")
TOLERANCE = 1e-7
TIGHTER = {"log_likelihood": 1e-9, "path": 1e-12}  # Two paths are compared by log-probability.
LOG_MODE_WORK = 20_000_000  # steps × states² on which hmmlearn's slow mode is timed

FAMILIES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "categorical": ("hmm", "CategoricalHMM", {}),
    "gaussian": ("hmm", "GaussianHMM", {"covariance_type": "diag"}),
    "gaussian-full": ("hmm", "GaussianHMM", {"covariance_type": "full"}),
    "gmm": ("hmm", "GMMHMM", {"n_mix": MIXTURES}),
    "multinomial": ("hmm", "MultinomialHMM", {"n_trials": TRIALS}),
    "poisson": ("hmm", "PoissonHMM", {}),
    "variational-categorical": ("vhmm", "VariationalCategoricalHMM", {}),
    "variational-gaussian-full": ("vhmm", "VariationalGaussianHMM", {"covariance_type": "full"}),
}


@dataclass(frozen=True)
class Cell:
    problem: Problem
    operation: str
    iterations: int = 1
    edited: bool = False  # Whether the parameters are assigned anew before each call.

    def __str__(self) -> str:
        repeats = f"-{self.iterations}-steps" if self.iterations > 1 else ""
        return f"{self.operation}{repeats} {self.problem}" + ", after an edit" * self.edited

    def head(self, steps: int) -> "Cell":
        return replace(self, problem=self.problem.head(steps))


# Gives the call, and the cell that it answers: the same one, or the start of its data.
Rival = Callable[[Cell], tuple[Call, Cell]]


def estimator_call(cell: Cell, library: str = "fasthmm", **options: Any) -> Call:
    """The cell through the estimators of fasthmm or hmmlearn."""
    problem = cell.problem
    parameters, (X, lengths) = problem.parameters(), problem.data()
    module, name, fixed = FAMILIES[problem.family]
    if library == "hmmlearn" and name == "GaussianHMM":
        options["covars_prior"] = 0.0
    if name.endswith("CategoricalHMM"):
        options["n_features"] = problem.width
    model = getattr(import_module(f"{library}.{module}"), name)(
        problem.states, n_iter=cell.iterations, tol=-np.inf, init_params="", **fixed, **options
    )
    if library == "hmmlearn":
        # Some of its families run k-means here even when every parameter is given.
        model.n_features, model._init = problem.width, lambda *_: None

    def restore() -> None:
        for attribute, value in parameters.items():
            setattr(model, attribute, value.copy())

    restore()
    if cell.operation == "em":
        learned = [name for name in parameters if not name.endswith("_prior_")]
        if problem.family == "gmm":
            learned.remove("covars_")  # hmmlearn centres them on the means before the step.
        if module == "vhmm":
            learned = [name for name in learned if "posterior" in name and "covars" not in name]
        return Call(
            lambda: model.fit(X, lengths),
            restore,
            lambda _: {name: np.array(getattr(model, name)) for name in learned},
        )
    if module == "vhmm":
        model.fit(X[:1000])  # Only a fit derives the point estimates that the queries use.
    run, key = {
        "score": (lambda: model.score(X, lengths), "log_likelihood"),
        "viterbi": (lambda: model.predict(X, lengths), "path"),
        "posteriors": (lambda: model.predict_proba(X, lengths), "posteriors"),
        "sample": (lambda: model.sample(len(X), random_state=0), "sample"),
    }[cell.operation]
    call = Call(run, read=lambda result: {key: result})
    if cell.edited:
        call.reset = restore
    if library == "hmmlearn" and key == "path":
        call.read = lambda path: {key: path, "judge": lambda p: _joint(model, X, lengths, p)}
    return call


def _joint(model: Any, X: np.ndarray, lengths: np.ndarray, path: np.ndarray) -> float:
    """log p(X, path) under an hmmlearn model."""
    first = np.cumsum(lengths) - lengths
    moves = model.transmat_[np.roll(path, 1), path]
    moves[first] = model.startprob_[path[first]]
    return np.log(moves).sum() + model._compute_log_likelihood(X)[np.arange(len(X)), path].sum()


def largest_error(answer: Answer, reference: Answer) -> float:
    """Raise AssertionError unless the answer agrees with hmmlearn's."""
    errors = []
    for name in reference.keys() - {"judge"}:
        got, expected = np.asarray(answer[name]), np.asarray(reference[name])
        assert got.shape == expected.shape, f"{name} has shape {got.shape}, not {expected.shape}"
        if name == "path" and not np.array_equal(got, expected):
            got, expected = reference["judge"](got), reference["judge"](expected)
        error = float(np.max(np.abs(got - expected) / np.maximum(1, np.abs(expected))))
        assert error <= TIGHTER.get(name, TOLERANCE), f"{name} is off by {error:.1e}"
        errors.append(error)
    return max(errors)


def scaling_mode(cell: Cell) -> tuple[Call, Cell]:
    return estimator_call(cell, "hmmlearn", implementation="scaling"), cell


def log_mode(cell: Cell) -> tuple[Call, Cell]:
    if _reference_mode(cell) == "scaling" and cell.operation != "viterbi":
        cell = cell.head(LOG_MODE_WORK // cell.problem.states**2)
    return estimator_call(cell, "hmmlearn", implementation="log"), cell


def _reference_mode(cell: Cell) -> str:
    """Logs lose digits on long sequences; scaling loses states where transitions are zero."""
    return "log" if cell.problem.kind in ("left-to-right", "periodic") else "scaling"


HMMLEARN: dict[str, Rival] = {"hmmlearn scaling": scaling_mode, "hmmlearn log": log_mode}


def measure(
    cell: Cell, rivals: dict[str, Rival] = HMMLEARN, rounds: int = ROUNDS, **options: Any
) -> Row:
    """Check fasthmm, then time it beside the rivals. One with a wrong answer is left out."""
    mode = _reference_mode(cell)

    @cache
    def reference(part: Cell) -> tuple[Call, Answer]:
        call = estimator_call(part, "hmmlearn", implementation=mode)
        return call, call.answer()

    calls = {"fasthmm": estimator_call(cell, **options)}
    error = largest_error(calls["fasthmm"].answer(), reference(cell)[1])
    wrong = []
    for name, rival in rivals.items():
        if name == f"hmmlearn {mode}":
            calls[name] = reference(cell)[0]
            continue
        call, part = rival(cell)
        call.scale = cell.problem.steps / part.problem.steps
        try:
            largest_error(call.answer(), reference(part)[1])
            calls[name] = call
        except (AssertionError, ValueError) as fault:
            wrong.append(f"{name}: {str(fault).splitlines()[0][:40]}")
    row = {"case": str(cell), "steps": cell.problem.steps, "seconds": best_times(calls, rounds)}
    return row | {"error": error} | ({"left out": "; ".join(wrong)} if wrong else {})
