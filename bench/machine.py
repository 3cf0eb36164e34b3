"""What the figures were measured on, and the most arithmetic that it can do."""

import platform
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distributions
from typing import Any

import cpuinfo
import joblib
import numba
from llvmlite.binding import get_host_cpu_name

from bench.cells import Cell
from bench.timing import Call, best_times
from fasthmm._simd.vectors import LANES, splat, total

CORES = joblib.cpu_count()
VECTOR_BITS = LANES * 64 // 2  # A vector of lanes fills two registers.
LIBRARIES = ("numba", "numpy", "hmmlearn", "dynamax", "jax", "pomegranate", "torch")
CHAINS = 6  # Twelve registers hide the latency of two FMA units, and still fit AVX2's sixteen.
MATRIX_PRODUCTS = {"score": 1, "posteriors": 2, "em": 3}


@cache
def describe() -> dict[str, Any]:
    versions = {package.name: package.version for package in distributions()}
    return {
        "cpu": f"{cpuinfo.get_cpu_info()['brand_raw']} ({get_host_cpu_name()})",
        "vector_bits": VECTOR_BITS,
        "cores": CORES,
        "versions": {"Python": platform.python_version()}
        | {name: versions[name] for name in LIBRARIES if name in versions},
    }


@numba.njit(nogil=True, fastmath={"contract"})
def _multiply_add(repeats: int, value: float) -> float:
    x = splat(value)
    a, b, c, d, e, f = splat(1.0), splat(2.0), splat(3.0), splat(4.0), splat(5.0), splat(6.0)
    for _ in range(repeats):
        a, b, c, d, e, f = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x, f * x + x
    return total(a + b + c + d + e + f)


@cache
def fma_peak(threads: int, repeats: int = 10_000_000) -> float:
    """Floating-point operations a second when every thread does nothing but multiply-add."""
    with ThreadPoolExecutor(threads) as pool:
        call = Call(lambda: list(pool.map(_multiply_add, [repeats] * threads, [0.5] * threads)))
        seconds = best_times({"fasthmm": call}, rounds=10)["fasthmm"]
    return 2 * LANES * CHAINS * repeats * threads / seconds


def share_of_peak(cell: Cell, seconds: float, threads: int = CORES) -> float:
    """Counts only the products with the transition matrix: 2·states² operations each a step."""
    operations = MATRIX_PRODUCTS[cell.operation] * 2 * cell.problem.states**2 * cell.problem.steps
    return operations / seconds / fma_peak(threads)
