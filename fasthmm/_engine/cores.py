"""How many threads the calling thread may use, by the limits that hold for other libraries."""

import os
import sys
from collections.abc import Callable
from functools import cache, lru_cache

from numba import config
from numba.np.ufunc import parallel

from fasthmm._simd import forks

_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")


def usable_cores() -> int:
    """The least of all limits, as they are now. Some belong to a thread, so ask in the caller's."""
    n_allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    limits = [_granted_cores(n_allowed), config.NUMBA_NUM_THREADS]
    limits += [_read_limit(os.environ.get(name, "")) for name in _VARIABLES]
    limits += [read() for read in _limit_readers(len(sys.modules))]
    # `numba.get_num_threads` would launch Numba's threads, which do not survive a fork.
    if parallel._is_initialized:
        limits.append(parallel._get_num_threads())
    return min(limit for limit in limits if limit and limit > 0)


@lru_cache(maxsize=8)
def _read_limit(text: str) -> int | None:
    first = text.partition(",")[0].strip()  # OpenMP takes a number for each level of nesting.
    return int(first) if first.isdecimal() else None


@cache
def _granted_cores(n_allowed: int) -> int:
    """It reads files, so it is asked again only when the affinity has another size."""
    from joblib import cpu_count  # It knows of affinity masks and container quotas.

    return cpu_count()


@lru_cache(maxsize=1)
def _limit_readers(n_modules: int) -> list[Callable[[], int | None]]:
    """One for each BLAS and OpenMP library. The search is slow, and only imports bring new ones."""
    from threadpoolctl import ThreadpoolController

    with forks.postponed:  # The search may hold the dynamic loader's lock.
        return [library.get_num_threads for library in ThreadpoolController().lib_controllers]
