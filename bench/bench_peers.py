import numpy as np
import pytest

from bench.cells import OPERATIONS, Cell, scaling_mode
from bench.problems import Problem, affordable

peers = pytest.importorskip("bench.peers", reason="run make bench-peers")
RIVALS = {"hmmlearn scaling": scaling_mode, **peers.PEERS}


def drawn(seed: int) -> Problem:
    """Odd state counts and ragged lengths: three different ones, since dynamax compiles each."""
    rng = np.random.default_rng(seed)
    states = int(2 ** rng.uniform(1, 6)) | 1
    lengths = rng.choice(rng.integers(20, 400, 3), affordable(states, 40_000))
    lengths = lengths[: np.searchsorted(lengths.cumsum(), len(lengths)) + 1]
    family, width = [("categorical", 2 ** rng.uniform(6, 12)), ("gaussian", rng.uniform(1, 61))][
        seed % 2
    ]
    return Problem(family, states, tuple(lengths.tolist()), int(width), seed=seed)


GRID = [
    Problem(family, states, lengths, width)
    for family, width in [("categorical", 27), ("gaussian", 3)]
    for states in (2, 4, 16, 64)
    for lengths in [(affordable(states, 200_000),), (50,) * 200]
] + [Problem("categorical", 256, (50,) * 200, 27)]
REALISTIC = [
    Problem("gaussian", 3, (200_000,), 1, "sticky"),
    Problem("categorical", 7, (100_000,), 40, "near-zero"),
    Problem("gaussian", 5, (100_000,), 2, "separated"),
    Problem("gaussian", 9, (100,) * 100, 60, "near-zero"),
]


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("problem", [*GRID, *map(drawn, range(8)), *REALISTIC], ids=str)
def test_peers(race, problem, operation):
    """Against hmmlearn, dynamax and pomegranate"""
    race(Cell(problem, operation), RIVALS)
