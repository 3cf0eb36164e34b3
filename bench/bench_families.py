import numpy as np
import pytest

from bench.cells import FAMILIES, OPERATIONS, Cell, estimator_call
from bench.problems import Problem
from bench.timing import best_times

CELLS = [
    Cell(Problem(family, states, lengths, 27 if "categorical" in family else 5), operation)
    for family in FAMILIES
    if family not in ("categorical", "gaussian")
    for states, lengths in [(4, (50_000,)), (16, (200,) * 100)]
    for operation in OPERATIONS
]


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_families(race, cell):
    """The other families against hmmlearn"""
    race(cell)


@pytest.mark.parametrize("family", FAMILIES)
def test_sample(record, family):
    """Sampling against hmmlearn"""
    cell = Cell(Problem(family, 4, (100_000,), 5), "sample")
    part = cell.head(5_000)
    calls = {"fasthmm": estimator_call(cell), "hmmlearn": estimator_call(part, "hmmlearn")}
    calls["hmmlearn"].scale = cell.problem.steps / part.problem.steps
    (X, path), (their_X, their_path) = (call.once() for call in calls.values())
    assert X.shape == (cell.problem.steps, their_X.shape[1])
    for state in range(cell.problem.states):  # The draws differ, so compare each state's mean.
        ours, theirs = X[path == state], their_X[their_path == state]
        standard_error = ours.std(axis=0) * np.sqrt(1 / len(ours) + 1 / len(theirs))
        assert np.all(np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) <= 5 * standard_error)
    record({"case": str(cell), "steps": cell.problem.steps, "seconds": best_times(calls)})
