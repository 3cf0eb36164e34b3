"""The cells of the speed check, and the worker that times them on one version of fasthmm.

The same file runs against the working tree and against the baseline. So a cell uses the public
interface alone, and looks names up only when it is built: the baseline may lack them.
"""

import argparse
import json
import logging
import math
import os
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter, process_time, thread_time
from typing import Any

import numpy as np

import fasthmm

Work = Callable[[], Any]

TURN_SECONDS = 0.015
SCRIPT = """
import numpy as np, fasthmm
X = np.random.default_rng(0).normal(np.repeat([0, 4, 8], 100))[:, None]
fasthmm.GaussianHMM(3, random_state=0).fit(X).predict(X)
"""


def draw(kind: str, n_states: int, n_rows: int, width: int, seed: int = 0) -> tuple[Any, dict]:
    """Rows, and the parameters that made them. Only NumPy draws, so both sides get the same."""
    rng = np.random.default_rng(seed)
    jumps = np.cumsum(rng.random(n_rows) < 0.1)
    states = rng.integers(n_states, size=jumps[-1] + 1)[jumps]
    values = {
        "startprob_": np.full(n_states, 1 / n_states),
        "transmat_": 0.9 * np.eye(n_states) + 0.1 / n_states,
    }
    if kind == "categorical":
        chances = rng.dirichlet(np.full(width, 0.7), n_states)
        below = chances.cumsum(axis=1)[states, :-1] < rng.random((n_rows, 1))
        return below.sum(axis=1, keepdims=True), values | {"emissionprob_": chances}
    if kind == "poisson":
        rates = rng.uniform(1, 30, (n_states, width))
        return rng.poisson(rates[states]), values | {"lambdas_": rates}
    means = rng.normal(0, 4 / np.sqrt(width), (n_states, width))
    covars = np.tile(np.eye(width), (n_states, 1, 1)) if kind == "full" else np.ones_like(means)
    return rng.normal(means[states]), values | {"means_": means, "covars_": covars}


def estimator(kind: str, n_states: int, **settings: Any) -> Any:
    name, more = {
        "categorical": ("CategoricalHMM", {}),
        "poisson": ("PoissonHMM", {}),
        "mixture": ("GMMHMM", {"n_mix": 2}),
        "diag": ("GaussianHMM", {}),
        "full": ("GaussianHMM", {"covariance_type": "full"}),
    }[kind]
    return getattr(fasthmm, name)(n_states, random_state=0, **more, **settings)


def given(kind: str, n_states: int, values: dict, **settings: Any) -> Any:
    model = estimator(kind, n_states, init_params="", **settings)
    for name, value in values.items():
        setattr(model, name, value.copy())
    return model


def one_pass(
    method: str, kind: str, n_states: int, shape: tuple[int, int], width: int, **settings: Any
) -> Work:
    """A query, or one EM step, on `shape[0]` sequences of `shape[1]` rows."""
    X, values = draw(kind, n_states, math.prod(shape), width)
    lengths = None if shape[0] == 1 else np.full(shape[0], shape[1])
    if method == "fit":
        return lambda: given(kind, n_states, values, n_iter=1, **settings).fit(X, lengths)
    return partial(getattr(given(kind, n_states, values, **settings), method), X, lengths)


def left_to_right(method: str) -> Work:
    X, values = draw("categorical", 16, 20_000, 27)
    values["transmat_"] = 0.999 * np.eye(16) + 0.001 * np.eye(16, k=1)
    values["transmat_"][-1, -1] = 1
    return partial(getattr(given("categorical", 16, values), method), X)


def default_fits(kind: str, n_rows: int, width: int, n_sets: int = 3, **settings: Any) -> Work:
    """Several data sets, so that the luck of one search counts for less."""
    sets = [draw(kind, 3, n_rows, width, seed)[0] for seed in range(n_sets)]
    return lambda: [estimator(kind, 3, **settings).fit(X) for X in sets]


def from_a_start(kind: str, width: int) -> Work:
    X, values = draw(kind, 3, 300, width)
    return lambda: given(kind, 3, values, n_iter=100, tol=-np.inf).fit(X)


def with_covariates() -> Work:
    X, _ = draw("diag", 3, 1000, 1)
    wind = np.random.default_rng(1).normal(size=(1000, 1))
    family = fasthmm.emissions.Gaussian
    return lambda: fasthmm.HMM(3, family(), random_state=0).fit(X, covariates=wind)


def many_fits() -> Work:
    rng = np.random.default_rng(0)
    series = rng.normal(3.0 * rng.integers(2, size=(50, 25)).repeat(20, axis=1))
    return partial(fasthmm.fit_many, fasthmm.GaussianHMM(2, random_state=0, n_jobs=1), series)


def script() -> Work:
    return partial(subprocess.run, [sys.executable, "-P", "-c", SCRIPT], check=True)


def _passes() -> dict[str, Callable[[], Work]]:
    names = {"score": "score", "predict_proba": "posteriors", "decode": "Viterbi", "fit": "EM step"}
    every, ends = tuple(names), ("score", "fit")
    return {
        f"{names[method]}, {kind} K{n_states} D{width} {shape[0]}x{shape[1]}": partial(
            one_pass, method, kind, n_states, shape, width
        )
        for methods, kind, n_states, shape, width in [
            (every[:3], "diag", 3, (1, 50), 1),
            (every[:1], "categorical", 3, (1, 50), 6),
            (every, "diag", 3, (200, 50), 3),
            (every, "categorical", 3, (1, 200_000), 27),
            (every, "diag", 8, (1, 50_000), 13),
            (every, "categorical", 16, (1, 100_000), 27),
            (ends, "diag", 8, (100, 100), 60),
            (ends, "full", 8, (1, 20_000), 13),
            (ends, "categorical", 64, (640, 50), 27),
            (ends, "categorical", 256, (128, 50), 27),
        ]
        for method in methods
    }


CELLS: dict[str, Callable[[], Work]] = {
    **_passes(),
    "score, left-to-right K16 1x20000": partial(left_to_right, "score"),
    "posteriors, left-to-right K16 1x20000": partial(left_to_right, "predict_proba"),
    "100 steps from a start, diag 300 rows": partial(from_a_start, "diag", 2),
    "100 steps from a start, categorical 300 rows": partial(from_a_start, "categorical", 6),
    "default fit, diag 300 rows": partial(default_fits, "diag", 300, 1),
    "default fit, diag 3000 rows": partial(default_fits, "diag", 3000, 3),
    "default fit, full 500 rows": partial(default_fits, "full", 500, 3),
    "default fit, categorical 1000 rows": partial(default_fits, "categorical", 1000, 6),
    "default fit, poisson 500 rows": partial(default_fits, "poisson", 500, 1),
    "default fit, mixture 500 rows": partial(default_fits, "mixture", 500, 2, 1),
    "default fit, covariates 1000 rows": with_covariates,
    "fit_many, 50 series of 500 rows": many_fits,
    "script, warm cache": script,
}
# A second thread that no longer helps makes the two-thread cell slower, and not its twin.
for _n_jobs in (1, 2)[: os.cpu_count()]:
    CELLS[f"EM step, categorical K16 D27 1x500000, n_jobs={_n_jobs}"] = partial(
        one_pass, "fit", "categorical", 16, (1, 500_000), 27, n_jobs=_n_jobs
    )
    CELLS[f"default fit, diag 20000 rows, n_jobs={_n_jobs}"] = partial(
        default_fits, "diag", 20_000, 3, 1, n_jobs=_n_jobs
    )


def slow_down(part: str, factor: float) -> None:
    """Make `part` take `factor` times as long, to try the check itself."""

    def slowed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = thread_time()
            result = function(*arguments, **keywords)
            end = start + factor * (thread_time() - start)
            while thread_time() < end:
                pass
            return result

        return call

    if part == "fit":
        fasthmm.base.BaseHMM.fit = slowed(fasthmm.base.BaseHMM.fit)
    else:
        from fasthmm._kernels.forward import forward

        kind = type(forward)
        call = slowed(lambda *arguments: kind.__call__(*arguments))
        forward.__class__ = type(kind.__name__, (kind,), {"__call__": call})


def turn(name: str, work: Work) -> float:
    """The least time of as many calls as fit into a turn.

    CPU time leaves out the waits that a busy machine adds, but it tells nothing of a second thread
    or of another process.
    """
    clock = perf_counter if "n_jobs" in name or "script" in name else process_time
    best, end = math.inf, perf_counter() + TURN_SECONDS
    while best == math.inf or perf_counter() < end:
        start = clock()
        work()
        best = min(best, clock() - start)
    return best


def serve() -> None:
    """Answer requests, a line of JSON each: the cells' names, to build some, or to time one."""
    answers, sys.stdout = sys.stdout, sys.stderr
    built: dict[str, Work] = {}

    def build(name: str) -> str | None:
        try:
            built[name] = CELLS[name]()
            built[name]()  # Compiling is not on the clock.
        except Exception:
            return traceback.format_exc()
        return None

    actions = {
        "list": lambda _: list(CELLS),
        "build": lambda names: {name: error for name in names if (error := build(name))},
        "time": lambda name: turn(name, built[name]),
    }
    for line in sys.stdin:
        action, argument = json.loads(line)
        print(json.dumps(actions[action](argument)), file=answers, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--slow-down", nargs=2)
    options = parser.parse_args()
    if Path(fasthmm.__file__).parents[1] != options.root:
        sys.exit(f"fasthmm was imported from {fasthmm.__file__}, and not from {options.root}")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if options.slow_down:
        slow_down(options.slow_down[0], float(options.slow_down[1]))
    serve()
