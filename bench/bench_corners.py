import pytest

from bench.cells import OPERATIONS, Cell, estimator_call
from bench.machine import CORES, fma_peak, share_of_peak
from bench.problems import Problem
from bench.startup import script_times
from bench.timing import best_times

UNSPLITTABLE = [
    Problem("categorical", 5, (20_000,), 27, "left-to-right"),
    Problem("gaussian", 5, (20_000,), 3, "left-to-right"),
    Problem("gaussian", 100, (10_000,), 3, "left-to-right"),
    Problem("gaussian", 4, (20_000,), 3, "periodic"),
]
TINY = [Problem("categorical", 3, (300,), 3), Problem("gaussian", 3, (300,), 1)]
TINY_CELLS = [
    *(
        Cell(p, op, edited=edited)
        for edited in (False, True)
        for p in TINY
        for op in OPERATIONS[:3]
    ),
    *(Cell(problem, "em", 100) for problem in TINY),
]
LARGE = [
    Problem("categorical", 4, (4_000_000,), 27),
    Problem("gaussian", 16, (500,) * 1000, 3),
    Problem("categorical", 64, (200_000,), 27),
]


def dense(states: int) -> Problem:
    return Problem("categorical", states, (max(50_000, 2**31 // states**2),), 27)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("problem", UNSPLITTABLE, ids=str)
def test_unsplittable(race, problem, operation):
    """One long sequence that cannot be split"""
    race(Cell(problem, operation))


@pytest.mark.parametrize("cell", TINY_CELLS, ids=str)
def test_tiny(race, cell):
    """Tiny calls"""
    race(cell)


@pytest.mark.parametrize("operation", ["score", "em"])
@pytest.mark.parametrize("states", [64, 128, 256, 512])
def test_peak(record, states, operation):
    """Dense models against the CPU's multiply-add peak"""
    cell = Cell(dense(states), operation)
    seconds = best_times({"fasthmm": estimator_call(cell)})
    share = share_of_peak(cell, seconds["fasthmm"])
    peak = fma_peak(CORES) / 1e9
    record({"case": str(cell), "seconds": seconds, "share of peak": share, "peak GFLOP/s": peak})


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("problem", LARGE, ids=str)
def test_threads(record, problem, operation):
    """Two threads against one"""
    cell = Cell(problem, operation)
    two, one = estimator_call(cell, n_jobs=2), estimator_call(cell, n_jobs=1)
    seconds = best_times({"fasthmm, 2 threads": two, "fasthmm, 1 thread": one}, rounds=10)
    record({"case": str(cell), "steps": problem.steps, "seconds": seconds})


def test_startup(record):
    """A whole script that imports, fits and predicts on 300 steps"""
    for case, seconds in script_times():
        slower = seconds["fasthmm"] / seconds["hmmlearn"]
        record({"case": case, "seconds": seconds, "time over hmmlearn's": round(slower, 2)})
