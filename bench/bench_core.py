import pytest

from bench.cells import OPERATIONS, Cell
from bench.problems import Problem, affordable, ragged


def shapes(states: int) -> list[tuple[int, ...]]:
    single = [(steps,) for steps in sorted({100, 10_000, affordable(states)})]
    batches = [(50,) * 200, ragged(affordable(states, 100_000))]
    return single + batches[: 1 if states > 64 else 2]


CELLS = [
    Cell(Problem(family, states, lengths, width), operation)
    for family, width in [("categorical", 27), ("gaussian", 3)]
    for states in (2, 3, 4, 8, 16, 64, 256)
    for lengths in shapes(states)
    for operation in OPERATIONS
]


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_core(race, cell):
    """Categorical and Gaussian models against hmmlearn"""
    race(cell)
