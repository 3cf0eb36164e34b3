"""Threads, forks, signals and the compile cache."""

import gc
import os
import platform
import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import fasthmm
from fasthmm._engine import threads
from fasthmm._simd.jit import kernel
from fasthmm.emissions import Gaussian

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

PROBLEM = """
import numpy as np, fasthmm
rng = np.random.default_rng(0)
problem = rng.dirichlet(np.ones(6)), rng.dirichlet(np.ones(6), 6), rng.normal(size=(100_000, 6))
"""
SMALL_KERNEL = """
import numpy as np
from fasthmm._kernels.checks import integer_range
for dtype in {dtypes}:
    assert integer_range(np.array([3, 200 // np.dtype(dtype).itemsize], dtype))[1] == 3
print(sum(integer_range.stats.cache_hits.values()))
"""


def start(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    unlimited = {name: text for name, text in os.environ.items() if "_NUM_THREADS" not in name}
    return subprocess.Popen(command, env=unlimited | environment, stdout=subprocess.PIPE, text=True)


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


def test_each_task_runs_once_and_asks_for_no_more_threads():
    seen = []
    threads.run_tasks(lambda index, _: seen.append((index, threads.count_threads(None))), 500, 4)
    assert sorted(seen) == [(index, 1) for index in range(500)]


@pytest.mark.skipif(
    not hasattr(os, "sched_setaffinity") or threads.count_threads(None) < 2,
    reason="needs two cores, and affinity masks",
)
def test_the_default_follows_the_limits_of_the_moment():
    code = """
    import os, numba, threadpoolctl
    from numba.np.ufunc import parallel
    from fasthmm._engine.threads import count_threads
    from fasthmm._engine.threads import run_tasks
    def is_limited():
        return [count_threads(n_jobs) for n_jobs in (None, -1, -2, 3)] == [1, 1, 1, 3]
    everything = count_threads(None)
    run_tasks(lambda index, poll: index, 4, None)
    assert count_threads(None) == everything > 1 and count_threads(-2) == everything - 1
    os.environ["OMP_NUM_THREADS"] = "1"  # As Dask does for the workers that it starts.
    assert count_threads(None) == everything
    del os.environ["OMP_NUM_THREADS"]
    with threadpoolctl.threadpool_limits(1):
        assert is_limited()
    import sklearn.cluster  # Brings OpenMP.
    with threadpoolctl.threadpool_limits(1, "openmp"):
        assert is_limited()
    if os.fork() == 0:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os._exit(not is_limited())
    assert os.wait()[1] == 0
    assert count_threads(None) == everything and not parallel._is_initialized
    numba.set_num_threads(1)
    print(is_limited())
    """
    assert finish(start(code)) == "True"
    code = "from fasthmm._engine.threads import count_threads; print(count_threads(None) == 1)"
    limits = [{"OMP_NUM_THREADS": " 1,4"}, {"NUMBA_NUM_THREADS": "1"}, {"OMP_NUM_THREADS": "many"}]
    assert [finish(start(code, **limit)) for limit in limits] == ["True", "True", "False"]


def test_concurrent_fits_leave_the_thread_limits_alone():
    rng = np.random.default_rng(0)
    x, wind = rng.normal(3.0 * rng.integers(2, size=50).repeat(20)), rng.normal(size=1000)

    def fit(seed):
        fasthmm.HMM(2, Gaussian(), random_state=seed, n_init=1).fit(x, covariates=wind)

    fit(0)
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fit, range(24)))
    assert threadpoolctl.threadpool_info() == before


FORK_DURING = """
import os, signal, sys, threading, time, types, fasthmm
sys.begun = threading.Event()
def pause():
    sys.begun.set()
    time.sleep(0.3)
sys.pause = pause
{}
threading.Thread(target=work).start()
sys.begun.wait()
if os.fork() == 0:
    signal.alarm(20)
    thread = threading.Thread(target=work)
    work(), thread.start(), thread.join()
    os._exit(0)
print(os.wait()[1])
thread = threading.Thread(target=lambda: (work(), __import__("colorsys")))
thread.start(), thread.join()
"""
LOCKING = {
    "import": """
fasthmm.__path__.append(os.environ["MORE"])
fasthmm._HOMES["value"] = "slow"
def work():
    assert fasthmm.value == 1
""",
    "llvm": """
from llvmlite.binding import ffi
def work():
    with ffi.lib._lock:
        pause()
""",
    "cached_property": """
import functools
class Lazy:
    value = functools.cached_property(lambda self: pause())
sys.modules["fasthmm.lazy"] = types.SimpleNamespace(Lazy=Lazy)
def work():
    Lazy().value
""",
}


@posix_only
@pytest.mark.parametrize("lock", LOCKING)
def test_a_child_inherits_no_lock_that_is_held(lock, tmp_path):
    (tmp_path / "slow.py").write_text("import sys\nsys.pause()\nvalue = 1\n")
    assert finish(start(FORK_DURING.format(LOCKING[lock]), MORE=str(tmp_path))) == "0"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets the mode of an x86 CPU")
def test_zeros_are_valid_where_subnormals_are_flushed():
    code = """
    import numba, numpy as np, pytest
    from scipy.sparse import csr_array
    from fasthmm import HMM, emissions
    from fasthmm._simd.vectors import flush_subnormals
    tiny = np.array([5e-324])
    numba.njit(lambda: flush_subnormals())()
    assert not tiny[0] > 0
    for family in emissions.Bernoulli([[0, 1]]), emissions.Multinomial([[0, 1]], [1, 0]):
        model = HMM(1, family)
        model.startprob_, model.transmat_ = [1], csr_array([[1.0]])
        assert abs(model.score([[0, 1], [0, family.__class__ is emissions.Bernoulli]])) < 1e-12
    from fasthmm._data import checks
    checks.require_non_negative(np.zeros(1), "rates")
    checks.read_transmat(csr_array(([1.0, 0, 1], [0, 1, 1], [0, 2, 3])), "transmat", 2)
    with pytest.raises(ValueError, match="non-negative"):
        checks.require_non_negative(np.array([-1e-300]), "rates")
    """
    finish(start(code))


def test_a_disabled_compiler_is_named():
    code = """
    try:
        import fasthmm
    except ImportError as error:
        print(error)
    """
    assert "cannot run with NUMBA_DISABLE_JIT" in finish(start(code, NUMBA_DISABLE_JIT="1"))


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
    from fasthmm._kernels.checks import integer_range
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


@posix_only
def test_only_a_terminal_is_told_of_compiling_and_only_once(tmp_path):
    ending = "import os; os.write(2, b'.')"

    def told(dtypes, reader, writer):
        command = [sys.executable, "-c", SMALL_KERNEL.format(dtypes=dtypes) + ending]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        with open(reader, "rb", buffering=0) as screen, open(writer, "wb") as stderr:
            subprocess.run(command, env=environment, stderr=stderr, check=True, timeout=300)
            text = b""
            while not text.endswith(b"\n.") and text != b".":
                text += screen.read(4096)
        return text.count(b"fasthmm is compiling")

    assert told(["i2"], *os.pipe()) == 0
    assert told(["i2"], *os.openpty()) == 0  # It is cached.
    assert told(["i4", "i8"], *os.openpty()) == 1


def test_the_compile_command_leaves_a_fit_nothing_to_compile(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = "import runpy, sys; sys.argv[1:] = 'compile', 'Poisson'\n"
    output = finish(start(command + "runpy.run_module('fasthmm', run_name='__main__')", **cache))
    assert "[1/1] Poisson" in output and str(tmp_path) in output
    code = """
    import numpy as np, fasthmm
    from numba.core import event
    X = np.random.default_rng(1).poisson(np.repeat([1, 9, 20, 9], 70))[:, None]
    with event.install_recorder("numba:compile") as compiles:
        fasthmm.PoissonHMM(3, random_state=0).fit(X).predict(X)
    print({each.data["dispatcher"].__name__ for _, each in compiles.buffer})
    """
    assert finish(start(code, **cache)) == "set()"


def test_a_kernel_gets_its_arguments_and_raises_its_errors():
    @kernel
    def echo(array, number, pair, flag, nothing):
        if number == 0:
            raise ValueError("no zeros")
        return array[1, 2], array.size, number, pair[0], pair[1][0], flag

    array = np.arange(24.0).reshape(4, 6)[::-1, ::2]
    for number in -3, np.int8(-3), np.uint64(2**64 - 1), np.float32(0.5):
        result = echo(array, number, (0.25, (7, None)), np.True_, None)
        assert result == (16, 12, number, 0.25, 7, True)
    with pytest.raises(ValueError, match="no zeros"):
        echo(array, 0, (0.25, (7, None)), False, None)
    with pytest.raises(OverflowError):
        echo(array, 2**70, (0.25, (7, None)), False, None)
    with pytest.raises(TypeError, match="numbers and arrays"):
        kernel(lambda number: None)(1j)
    assert gc.isenabled()


def test_it_works_where_nothing_can_be_written(tmp_path):
    # File modes do not stop root, so the calls that would write are made to fail.
    read_only = """
import os
def refuse(*args, **kwargs):
    raise PermissionError("read-only file system")
os.makedirs = refuse
"""
    code, cache = SMALL_KERNEL.format(dtypes=["i4"]), {"NUMBA_CACHE_DIR": str(tmp_path)}
    hits = [finish(start(first + code, **cache)) for first in (read_only, "", read_only)]
    assert hits == ["0", "0", "1"]


def copy_package(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(fasthmm.__path__[0], folder / "fasthmm", ignore=ignored)


def count_hits(path, **environment):
    first = f"import sys; sys.path.insert(0, {str(path)!r})"
    last = "assert sys.modules['fasthmm'].__file__.startswith(sys.path[0])"
    return int(finish(start(first + SMALL_KERNEL.format(dtypes=["i4"]) + last, **environment)))


def test_the_cache_follows_all_the_source_and_stays_bounded(tmp_path):
    package, cache = (
        copy_package(tmp_path),
        {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path)},
    )
    versions = package / "__pycache__" / "fasthmm-kernels"
    for age in range(7):
        (versions / f"old{age}").mkdir(parents=True)
        os.utime(versions / f"old{age}", (100 - age, 100 - age))
    assert count_hits(tmp_path, **cache) == 0
    os.utime(package / "_kernels" / "checks.py", (0, 0))
    assert count_hits(tmp_path, **cache) == 1
    with open(package / "plot" / "_fits.py", "a") as unrelated:
        unrelated.write("# Edited.\n")
    assert count_hits(tmp_path, **cache) == 0
    names = sorted(each.name for each in versions.iterdir())
    assert len(names) == 5 and names[2:] == ["old0", "old1", "old2"]


def test_it_runs_from_a_zip_and_caches(tmp_path):
    copy_package(tmp_path / "source")
    archive = shutil.make_archive(str(tmp_path / "packed"), "zip", tmp_path / "source")
    cache = {"NUMBA_CACHE_DIR": "", "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    assert [count_hits(archive, **cache) for _ in range(2)] == [0, 1]


@posix_only
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_ends_work_that_would_take_an_hour(n_jobs):
    code = f"""
    import signal, numpy as np, fasthmm
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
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
