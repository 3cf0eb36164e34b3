"""How often a default fit finds the best model, and what that costs.

SEEDS=100:120 chooses the seeds, and STATES=2,5,20 the sizes of the simulated models.
"""

import os
from collections.abc import Callable
from statistics import geometric_mean
from time import perf_counter

import hmmlearn.hmm
import numpy as np
import pytest

import fasthmm
from bench import search_tasks
from bench.problems import Problem
from bench.search_tasks import Task
from bench.timing import Call, best_times

SEEDS = range(*map(int, os.environ.get("SEEDS", "0:3").split(":")))
STATES = [int(each) for each in os.environ.get("STATES", "3").split(",")]
NEAR = 0.5


def _attempt(task: Task, make: Callable, seed: int) -> tuple[bool, float]:
    model, start = make(seed), perf_counter()
    try:
        seconds = (model.fit(task.X), perf_counter() - start)[1]
        return model.score(task.X) > task.target - NEAR, seconds
    except ValueError:  # A broken model, which hmmlearn sometimes leaves.
        assert make is task.theirs
        return False, perf_counter() - start


def _row(case: str, tasks: list[tuple[Task, int]]) -> dict:
    row: dict = {"case": case, "runs": len(tasks)}
    seconds = {}
    for name, side in ("fasthmm", "ours"), ("hmmlearn", "theirs"):
        if make := getattr(tasks[0][0], side):
            _attempt(tasks[0][0], make, 0)  # Imports and compiles.
            found, times = zip(*(_attempt(t, getattr(t, side), s) for t, s in tasks), strict=True)
            row[f"{name}'s share of hits"] = float(np.mean(found))
            seconds[name] = geometric_mean(times)
    return row | {"seconds": seconds}


@pytest.mark.skipif(not search_tasks.DATA.exists(), reason="../shared/data is absent")
@pytest.mark.parametrize("name", search_tasks.REAL)
def test_search_real(record, name):
    """Default fits that come within 0.5 of the best known log-likelihood"""
    task = search_tasks.real(name)
    record(_row(name, [(task, seed) for seed in SEEDS]))


@pytest.mark.parametrize("family", search_tasks.FAMILIES)
def test_search_simulated(record, family):
    """Default fits that come within 0.5 of the true model's log-likelihood, or beat it"""
    tasks = [
        (search_tasks.simulated(family, n_states, ("sticky", "fast")[seed % 2], seed), seed)
        for n_states in STATES
        for seed in SEEDS
    ]
    record(_row(family, tasks))


LARGE = [
    ("GaussianHMM", Problem("gaussian", 2, (100_000,), 1, "separated"), {}),
    ("GaussianHMM", Problem("gaussian", 4, (100_000,), 3), {}),
    ("CategoricalHMM", Problem("categorical", 4, (100_000,), 27), {}),
    ("PoissonHMM", Problem("poisson", 3, (100_000,), 1), {}),
    ("GaussianHMM", Problem("gaussian", 4, (100_000,), 3, "separated"), {"n_iter": 100}),
    ("CategoricalHMM", Problem("categorical", 2, (100_000,), 6), {"n_iter": 100}),
]


@pytest.mark.parametrize(("name", "problem", "settings"), LARGE, ids=str)
def test_search_large(record, name, problem, settings):
    """A whole fit to large data, search included"""
    X, settings = problem.data()[0], settings and settings | {"tol": 1e-3}
    models = {
        home.__name__.split(".")[0]: getattr(home, name)(problem.states, random_state=0, **settings)
        for home in (fasthmm, hmmlearn.hmm)
    }
    seconds = best_times({key: Call(lambda m=m: m.fit(X)) for key, m in models.items()})
    lead = models["fasthmm"].score(X) - models["hmmlearn"].score(X)
    assert lead > -NEAR
    case = f"{problem}, {'n_iter=100, tol=1e-3' if settings else 'defaults'}"
    record({"case": case, "steps": problem.steps, "seconds": seconds, "lead in score": lead})
