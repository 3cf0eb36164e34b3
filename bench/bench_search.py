"""How often a default fit finds the best model, and what that costs.

SEEDS=2000:2500 chooses the trials, whose rules are in trials.py. Its first 20 seed the real tasks.
"""

import os
from collections.abc import Callable
from statistics import geometric_mean
from time import perf_counter

import hmmlearn.hmm
import numpy as np
import pytest

import fasthmm
from bench import search_tasks, trials
from bench.problems import Problem
from bench.search_tasks import Task
from bench.timing import Call, best_times
from bench.trial_data import TRAITS
from bench.trial_families import FAMILIES
from fasthmm._fit.em import Run
from fasthmm._fit.search.misfit import Residuals

SEEDS = range(*map(int, os.environ.get("SEEDS", "20000:20600").split(":")))
NEAR = 0.5


def _attempt(task: Task, make: Callable, seed: int) -> tuple[bool, float]:
    data = [task.X]
    if isinstance(task.X, list):
        data = [np.concatenate(task.X), [len(sequence) for sequence in task.X]]
    model, start = make(seed), perf_counter()
    try:
        seconds = (model.fit(*data), perf_counter() - start)[1]
        return model.score(*data) > task.target - NEAR, seconds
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
    record(_row(name, [(task, seed) for seed in SEEDS[:20]]))


def test_search_trials(record):
    """Default fits that match EM from the true parameters, on data with awkward traits"""
    verdicts = [trials.judge(trials.draw(seed)) for seed in SEEDS]
    groups = {"no trait": [v for v in verdicts if not v.traits]}
    groups |= {trait: [v for v in verdicts if trait in v.traits] for trait in TRAITS}
    groups |= {family: [v for v in verdicts if v.family == family] for family in FAMILIES}
    for case, group in (groups | {"all": verdicts}).items():
        if group:
            outcomes = [v.against_peer for v in group]
            record(
                {
                    "case": case,
                    "runs": len(group),
                    "matches": sum(v.matches for v in group),
                    "compared with hmmlearn": outcomes.count("no worse") + outcomes.count("worse"),
                    "worse than hmmlearn": outcomes.count("worse"),
                    "seconds": {"fasthmm": geometric_mean(v.seconds for v in group)},
                }
            )


@pytest.mark.parametrize("seed", SEEDS[:5])
def test_search_chromatin(record, monkeypatch, seed):
    """A default fit of 15 chromatin states, some of them rare, to two million rows"""
    task, rows = search_tasks.chromatin(), []
    advance, residuals_of = Run.advance, Residuals.of

    def counted_steps(run, *args, **kwargs):
        n_before, has_stopped = run.n_passes, advance(run, *args, **kwargs)
        rows.append((run.n_passes - n_before) * run.source.n_rows)
        return has_stopped

    def counted_check(residuals, observed):
        rows.append(observed.n_rows)
        return residuals_of(residuals, observed)

    task.ours(0).fit(task.X[:2000])  # Compiles.
    monkeypatch.setattr(Run, "advance", counted_steps)
    monkeypatch.setattr(Residuals, "of", counted_check)
    start = perf_counter()
    model = task.ours(seed).fit(task.X)
    seconds, passes = perf_counter() - start, sum(rows) / len(task.X)
    record(
        {
            "case": f"seed {seed}",
            "lead over the truth": model.score(task.X) - task.target,
            "passes over the data": passes,
            "seconds": {"fasthmm": seconds},
        }
    )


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
