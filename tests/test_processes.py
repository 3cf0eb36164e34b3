"""Threads, forks, signals and the compile cache."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fasthmm
from fasthmm.engine import threads

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

PROBLEM = """
import numpy as np, fasthmm
rng = np.random.default_rng(0)
problem = rng.dirichlet(np.ones(6)), rng.dirichlet(np.ones(6), 6), rng.normal(size=(100_000, 6))
"""
SMALL_KERNEL = """
import numpy as np
from fasthmm.kernels.checks import integer_range
for dtype in {dtypes}:
    assert integer_range(np.array([3, 200 // np.dtype(dtype).itemsize], dtype))[1] == 3
print(sum(integer_range.stats.cache_hits.values()))
"""


def start(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0
    return output.strip()


def test_many_python_threads_get_the_same_bits():
    rng = np.random.default_rng(0)
    chain = rng.dirichlet(np.ones(6)), rng.dirichlet(np.ones(6), 6)
    tables = [rng.normal(size=(n_rows, 6)) for n_rows in [50, 60_000, 3000, 90_000] * 4]

    def posteriors(table):
        return fasthmm.forward_backward(*chain, table).posteriors

    with ThreadPoolExecutor(6) as pool:
        for table, result in zip(tables, list(pool.map(posteriors, tables)), strict=True):
            assert_array_equal(result, posteriors(table))


def test_of_several_errors_the_first_task_wins():
    def task(index, poll):
        if index in (3, 4):
            raise KeyError(index)
        return index

    for _ in range(50):
        with pytest.raises(KeyError, match="3"):
            threads.run_tasks(task, 8, 4)


def test_joblib_workers_share_the_cores():
    counts = joblib.Parallel(2)(joblib.delayed(threads.count_threads)(None) for _ in range(2))
    assert max(counts) <= max(joblib.cpu_count() // 2, 1)


@posix_only
def test_a_forked_child_has_threads_of_its_own():
    code = """
import multiprocessing
def work(_):
    return fasthmm.viterbi(*problem, n_jobs=2).log_prob[0]
expected = work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(work, range(2)) == [expected] * 2)
"""
    assert finish(start(PROBLEM + code)) == "True"


@posix_only
def test_a_child_forked_during_a_compile_can_compile(tmp_path):
    code = """
    import os, threading, numpy as np
    from numba.core.compiler_lock import global_compiler_lock
    from fasthmm.kernels.checks import integer_range
    compiling = threading.Event()
    def compile_one():
        with global_compiler_lock:
            compiling.set()
            integer_range(np.ones(1, np.int8))
    threading.Thread(target=compile_one).start()
    compiling.wait()
    if os.fork() == 0:
        print(integer_range(np.ones(1, np.int16)), flush=True)
        os._exit(0)
    os.wait()
    """
    assert finish(start(code, NUMBA_CACHE_DIR=str(tmp_path))) == "(False, 1.0, 1.0)"


def test_processes_that_compile_at_once_leave_a_sound_cache(tmp_path):
    dtypes, cache = ["u1", "i2", "i4", "i8"], {"NUMBA_CACHE_DIR": str(tmp_path)}
    orders = [dtypes[first:] + dtypes[:first] for first in range(3)]
    for process in [start(SMALL_KERNEL.format(dtypes=order), **cache) for order in orders]:
        finish(process)
    assert finish(start(SMALL_KERNEL.format(dtypes=dtypes), **cache)) == "4"


def test_it_works_where_nothing_can_be_written():
    # File modes do not stop root, so the calls that would write are made to fail.
    read_only = """
import os
def refuse(*args, **kwargs):
    raise PermissionError("read-only file system")
os.makedirs = refuse
"""
    assert finish(start(read_only + SMALL_KERNEL.format(dtypes=["i4"]))) == "0"


@posix_only
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_ends_work_that_would_take_an_hour(n_jobs):
    code = f"""
    import numpy as np, fasthmm
    model = fasthmm.CategoricalHMM(1000, n_jobs={n_jobs})
    model.startprob_, model.transmat_ = np.full(1000, 1e-3), np.full((1000, 1000), 1e-3)
    model.emissionprob_ = np.full((1000, 2), 0.5)
    X = np.zeros((10**8, 1), np.uint8)
    expected = model.score(X[:3000])
    try:
        print("working", flush=True)
        model.score(X)
    except KeyboardInterrupt:
        print(model.score(X[:3000]) == expected)
    """
    process = start(code)
    assert process.stdout.readline() == "working\n"
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1)
    process.send_signal(signal.SIGINT)
    assert finish(process) == "True"
