"""How many threads the calling thread may use, by the limits that hold for other libraries."""

import os
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from numba import config
from numba.np.ufunc import parallel

from fasthmm._simd import forks

# Read once, as OpenMP does: Dask sets it in the client's process when it starts local workers.
_FIRST_LEVEL = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
_OMP_LIMIT = int(_FIRST_LEVEL) if _FIRST_LEVEL.isdecimal() else None


def usable_cores() -> int:
    """The least of all limits, as they are now. Some belong to a thread, so ask in the caller's."""
    n_allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    limits = [_granted_cores(n_allowed), config.NUMBA_NUM_THREADS, _OMP_LIMIT]
    limits += [read() for read in _limit_readers(len(sys.modules))]
    # `numba.get_num_threads` would launch Numba's threads, which do not survive a fork.
    if parallel._is_initialized:
        limits.append(parallel._get_num_threads())
    return min(limit for limit in limits if limit and limit > 0)


@cache
def _granted_cores(n_allowed: int) -> int:
    """It reads files, so it is asked again only when the affinity has another size."""
    from joblib import cpu_count  # It knows of affinity masks and container quotas.

    return cpu_count()


@lru_cache(maxsize=1)
def _limit_readers(n_modules: int) -> list[Callable[[], int | None]]:
    return [library.get_num_threads for library in thread_pools(n_modules).lib_controllers]


@lru_cache(maxsize=1)
def thread_pools(n_modules: int) -> Any:
    """Those of BLAS and OpenMP libraries. The search is slow, and only imports bring new ones."""
    from threadpoolctl import ThreadpoolController

    with forks.postponed:  # The search may hold the dynamic loader's lock.
        return ThreadpoolController()
