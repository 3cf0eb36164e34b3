"""Working memory, results in the caller's arrays, and work that cannot fit."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from bench.footprint import make_model, measure
from fasthmm import hmm
from fasthmm._engine import workspace

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="caps memory through Linux's /proc")


def peak_bytes(work):
    """Kernels allocate nothing, so NumPy's own accounts are complete."""
    workspace._idle = workspace._Idle()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("chain", ["mixing", "left-to-right"])
@pytest.mark.parametrize("operation", ["score", "fit", "predict"])
def test_memory_maps_are_neither_copied_nor_widened(operation, chain, tmp_path):
    """With two states the windows are so small that one byte a step would show."""
    n_steps, model = 10**7, make_model("categorical", chain, 2).set_params(n_jobs=1)
    np.save(tmp_path / "X.npy", np.random.default_rng(0).integers(4, size=n_steps, dtype=np.uint8))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    out = {"out": np.empty(n_steps, np.uint8)} if operation == "predict" else {}
    getattr(model, operation)(X, **out)  # Loading the kernels allocates too.
    assert peak_bytes(lambda: getattr(model, operation)(X, **out)) < n_steps


@linux_only
@pytest.mark.parametrize(
    "job",
    [
        "search categorical mixing 2500000 25000",
        "fit gaussian periodic 2500000 1",
        "predict_proba categorical mixing 2500000 1",
    ],
)
def test_work_runs_under_a_cap_that_one_table_would_break(job):
    assert measure(*job.split(), "--cap", 256)["MB"] < 256


@pytest.mark.parametrize("algorithm", ["viterbi", "map"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint64])
def test_a_path_goes_into_any_integer_array(algorithm, dtype, tmp_path):
    model = make_model("categorical", "mixing", 5).set_params(algorithm=algorithm)
    X = model.sample(30_000, 0)[0]
    score, path = model.decode(X)
    for out in (
        np.memmap(tmp_path / "path", dtype, "w+", shape=len(X)),
        np.zeros(2 * len(X), dtype)[::-2],
    ):
        found = model.decode(X, out=out)
        assert found[0] == score
        assert found[1] is out
        np.testing.assert_array_equal(out, path)


@pytest.mark.parametrize("order", ["C", "F"])
def test_posteriors_go_into_a_memory_map(order, tmp_path):
    model = make_model("gaussian", "mixing", 3)
    X = model.sample(30_000, 0)[0]
    out = np.memmap(tmp_path / "posteriors", np.float64, "w+", shape=(len(X), 3), order=order)
    assert model.predict_proba(X, out=out) is out
    np.testing.assert_array_equal(out, model.predict_proba(X))


def test_an_unfit_out_is_refused():
    model, X = make_model("categorical", "mixing", 200), np.zeros(10, np.uint8)
    for out, message in [
        (np.empty(10, np.int8), "integer dtype for 200 states"),
        (np.empty(10), "integer dtype"),
        (np.empty(9, int), "shape"),
        (np.broadcast_to(0, 10), "writable"),
        ([0] * 10, "NumPy array"),
        (X, "share memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(X, out=out)
    with pytest.raises(ValueError, match="float64"):
        model.predict_proba(X, out=np.empty((10, 200), np.float32))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("kind", [hmm.CategoricalHMM, hmm.GaussianHMM, hmm.GMMHMM, hmm.PoissonHMM])
def test_a_million_dense_states_are_refused_before_any_table_is_made(kind, method):
    def attempt():
        with pytest.raises(ValueError, match=r"1,000,000 states would take 7,450\.6 GiB"):
            getattr(kind(10**6), method)(np.arange(100)[:, None] % 4)

    attempt()
    assert peak_bytes(attempt) < 10**6


@linux_only
def test_a_result_that_cannot_fit_is_refused_with_its_size():
    script = """
import resource, numpy as np
from bench.footprint import make_model
resource.setrlimit(resource.RLIMIT_DATA, (2**33, 2**33))
make_model("categorical", "mixing", 256).predict_proba(np.zeros(2**23, np.uint8))
"""
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert "would take 16.0 GiB. Pass out=" in done.stderr
