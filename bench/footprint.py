"""Time and memory of one job, in a process of its own. It needs Linux's /proc.

python -m bench.footprint OPERATION FAMILY CHAIN STEPS SEQUENCES [STATES] [--cap MB]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from bench.timing import silence
from fasthmm import hmm
from fasthmm._engine import workspace

PIECE = 1_000_000


def measure(*arguments: object) -> dict[str, float]:
    """The job's "seconds", the process's resident "peak MB", and the "MB" that the job added."""
    command = [sys.executable, "-m", "bench.footprint", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field + ":"))


def make_model(family: str, chain: str, n_states: int):
    rng, stay = np.random.default_rng(0), np.eye(n_states)
    if family == "categorical":
        model = hmm.CategoricalHMM(n_states, n_iter=1, init_params="")
        model.emissionprob_ = rng.dirichlet(np.full(4, 2.0), n_states)
    else:
        model = hmm.GaussianHMM(n_states, n_iter=1, init_params="")
        model.means_, model.covars_ = 2.0 * np.arange(n_states)[:, None], np.ones((n_states, 1))
    model.startprob_ = np.full(n_states, 1 / n_states)
    if chain == "mixing":
        model.transmat_ = 0.9 * stay + 0.1 / n_states
    elif chain == "periodic":
        model.transmat_ = np.roll(stay, 1, axis=1)
    else:
        model.transmat_ = 0.999 * stay + 0.001 * np.eye(n_states, k=1)
        model.transmat_[-1, -1] = 1
    return model


def mapped(path: Path, dtype: type, shape: tuple[int, ...]) -> np.ndarray:
    """A map whose pages are resident already, so that they count as input and not as work."""
    array = np.memmap(path, dtype, "w+", shape=shape)
    array[:] = 0
    return array


def make_job(operation: str, model, n_steps: int, n_sequences: int, folder: Path):
    dtype = np.uint8 if isinstance(model, hmm.CategoricalHMM) else np.float32
    X = mapped(folder / f"X{n_steps}", dtype, (n_steps, 1))
    for start in range(0, n_steps, PIECE):
        X[start : start + PIECE] = model.sample(min(PIECE, n_steps - start), start)[0]
    lengths = np.diff(np.linspace(0, n_steps, n_sequences + 1).astype(np.int64))
    if operation == "search":
        return lambda: type(model)(model.n_components, n_iter=2, random_state=0).fit(X, lengths)
    if operation == "predict":
        out = mapped(folder / f"out{n_steps}", np.uint8, (n_steps,))
    elif operation == "predict_proba":
        out = mapped(folder / f"out{n_steps}", np.float64, (n_steps, model.n_components))
    else:
        return lambda: getattr(model, operation)(X, lengths)
    return lambda: getattr(model, operation)(X, lengths, out=out)


def main() -> None:
    parser = argparse.ArgumentParser()
    operations = ["score", "fit", "search", "partial_fit", "predict", "predict_proba"]
    parser.add_argument("operation", choices=operations)
    parser.add_argument("family", choices=["categorical", "gaussian"])
    parser.add_argument("chain", choices=["mixing", "periodic", "left-to-right"])
    parser.add_argument("steps", type=int)
    parser.add_argument("sequences", type=int)
    parser.add_argument("states", type=int, nargs="?", default=16)
    parser.add_argument("--cap", type=int, help="MB of new private memory that the job may take")
    args = parser.parse_args()
    silence()
    with tempfile.TemporaryDirectory() as folder:
        # The first job loads the kernels and starts the threads.
        warm_up, job = (
            make_job(
                args.operation,
                make_model(args.family, args.chain, args.states),
                n_steps,
                max(args.sequences * n_steps // args.steps, 1),
                Path(folder),
            )
            for n_steps in (min(100_000, args.steps // 2), args.steps)
        )
        warm_up()
        # Scratch memory that the warm-up left would go uncounted.
        workspace._idle = workspace._Idle()
        if args.cap:
            import resource  # Windows lacks it.

            limit = status("VmData") + args.cap * 10**6
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
        before, start = status("VmRSS"), perf_counter()
        job()
        seconds = perf_counter() - start
        peak = status("VmHWM")
        print(json.dumps({"seconds": seconds, "MB": (peak - before) / 1e6, "peak MB": peak / 1e6}))


if __name__ == "__main__":
    main()
