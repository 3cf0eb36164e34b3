"""Fail if fasthmm has lost speed against hmmlearn in the same run, or from a second thread."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from bench.bench_corners import TINY, UNSPLITTABLE
from bench.cells import HMMLEARN, OPERATIONS, Cell, estimator_call, measure
from bench.machine import CORES, VECTOR_BITS
from bench.problems import Problem, ragged
from bench.startup import script_times
from bench.tables import ratios
from bench.timing import best_times, silence

FLOORS = Path(__file__).with_name("floors.json")
FRACTION = 0.6  # Above the 0.5 of a kernel at half speed, and well below the noise.
WIDTH_FACTOR = {512: 1.0, 256: 2 / 3, 128: 0.4}
UNMEASURED_WIDTH = 0.7
ATTEMPTS = 3

LARGE = [
    Problem("categorical", 4, (200_000,), 27),
    Problem("gaussian", 8, ragged(50_000), 13),
    Problem("categorical", 16, (100_000,), 27),
]
SMALL_BATCH = Problem("gaussian", 2, (50,) * 200, 3)
WIDE = Problem("gaussian", 9, (100,) * 100, 60)
THREADED = Cell(Problem("categorical", 16, (1_000_000,), 27), "em")
CELLS = [
    *(
        Cell(p, operation)
        for p in [*LARGE, SMALL_BATCH, UNSPLITTABLE[1]]
        for operation in OPERATIONS
    ),
    Cell(UNSPLITTABLE[3], "posteriors"),
    *(Cell(WIDE, operation) for operation in ("score", "em")),
    *(Cell(Problem("categorical", 64, (50,) * 640, 27), op) for op in ("score", "em")),
    *(Cell(Problem("categorical", 256, (50,) * 128, 27), op) for op in ("score", "em")),
    *(Cell(TINY[0], operation) for operation in OPERATIONS[:3]),
    *(Cell(problem, "em", 100) for problem in TINY),
]


def cell_ratio(cell: Cell) -> dict[str, float]:
    # One fixed mode a cell, so that a ratio always means the same.
    mode = "hmmlearn scaling" if cell.problem.kind == "dense" else "hmmlearn log"
    row = measure(cell, {mode: HMMLEARN[mode]}, rounds=5, n_jobs=1)
    return {str(cell): ratios(row)[mode]}


def thread_ratio() -> dict[str, float]:
    calls = {f"fasthmm {n}": estimator_call(THREADED, n_jobs=n) for n in (1, 2)}
    one, two = best_times(calls, rounds=15).values()
    return {f"two threads against one, {THREADED}": one / two}


def script_ratios() -> dict[str, float]:
    return {case: s["hmmlearn"] / s["fasthmm"] for case, s in script_times(rounds=2)}


CHECKS: list[Callable[[], dict[str, float]]] = [
    *(partial(cell_ratio, cell) for cell in CELLS),
    *([thread_ratio] if CORES > 1 else []),
    script_ratios,
]


def floors_for(saved: dict[str, dict[str, float]], bits: int) -> dict[str, float]:
    """The floors measured at this vector width, or else lenient ones from the nearest width."""
    if str(bits) in saved:
        return saved[str(bits)]
    nearest = min(map(int, saved), key=lambda other: abs(other - bits))
    scale = UNMEASURED_WIDTH * min(1, WIDTH_FACTOR[bits] / WIDTH_FACTOR[nearest])
    return {case: floor * scale for case, floor in saved[str(nearest)].items()}


def calibrate(saved: dict[str, dict[str, float]]) -> None:
    floors = saved[str(VECTOR_BITS)] = {}
    for check in CHECKS:
        for case, ratio in check().items():
            floors[case] = float(f"{FRACTION * ratio:.3g}")
            print(f"{case:60} {ratio:7.2f}×  floor {floors[case]:7.2f}×", flush=True)
    FLOORS.write_text(json.dumps(saved, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def slow_cases(floors: dict[str, float]) -> list[str]:
    """The cases under their floor at every attempt. Retries come last, when noise has passed."""
    pending, passed, slow = CHECKS, set(), {}
    for _ in range(ATTEMPTS):
        slow = {}
        for check in pending:
            for case, ratio in check().items():
                if case not in floors:
                    sys.exit(f"{case} has no floor: run make speed-check ARGS=--calibrate")
                if ratio >= floors[case]:
                    passed.add(case)
                elif case not in passed:
                    slow[case] = check
                verdict = "ok" if case in passed else "slow"
                print(f"{case:60} {ratio:7.2f}×  floor {floors[case]:7.2f}×  {verdict}", flush=True)
        pending = list(dict.fromkeys(slow.values()))
    return list(slow)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibrate", action="store_true", help="write this vector width's floors")
    calibrating = parser.parse_args().calibrate
    saved = json.loads(FLOORS.read_text(encoding="utf-8"))
    silence()
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # For the scripts.
    print(f"Speed over hmmlearn's, on one thread with {VECTOR_BITS}-bit vectors")
    with threadpool_limits(1):
        if calibrating:
            calibrate(saved)
        elif not saved:
            sys.exit("There are no floors: run make speed-check ARGS=--calibrate")
        elif slow := slow_cases(floors_for(saved, VECTOR_BITS)):
            sys.exit(f"Under the floor {ATTEMPTS} times running:\n  " + "\n  ".join(slow))


if __name__ == "__main__":
    main()
