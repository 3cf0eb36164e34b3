"""Run numbered tasks on a shared pool, so that neither results nor errors depend on timing."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from numba import config

Result = TypeVar("Result")
Poll = Callable[[], None]  # Raises if the task that calls it is no longer wanted.


class _Cancelled(Exception):
    pass


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max((os.cpu_count() or 1) - 1, 1), thread_name_prefix="fasthmm")


@cache
def _usable_cores() -> int:
    from joblib import cpu_count  # It knows of affinity masks and container quotas.

    # In its worker processes joblib sets NUMBA_NUM_THREADS to their share of the cores.
    return min(cpu_count(), config.NUMBA_NUM_THREADS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


def count_threads(n_jobs: int | None) -> int:
    if n_jobs is None:
        return _usable_cores()
    return n_jobs if n_jobs > 0 else max(_usable_cores() + 1 + n_jobs, 1)


def keep_going() -> None:
    """The poll of a task that runs in the caller's thread, where Ctrl-C arrives by itself."""


def run_tasks(task: Callable[[int, Poll], Result], count: int, n_jobs: int | None) -> list[Result]:
    """`[task(0, poll), task(1, poll), ...]`. Of several errors, the first task's is raised."""
    n_threads = 1 if count == 1 else min(count_threads(n_jobs), count)
    if n_threads == 1:
        return [task(index, keep_going) for index in range(count)]

    results: list[Any] = [None] * count
    errors: dict[int, BaseException] = {}
    failed = [count]  # Tasks past the least of these are cancelled.
    tickets = itertools.count()

    def work() -> None:
        def poll() -> None:
            if index > min(failed):
                raise _Cancelled

        while (index := next(tickets)) < min(failed):
            try:
                results[index] = task(index, poll)
            except Exception as error:
                errors[index] = error
                failed.append(index)

    helpers = []
    try:
        helpers += [_pool().submit(work) for _ in range(n_threads - 1)]
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    except BaseException:
        failed.append(-1)
        for helper in helpers:  # They may still be writing into the caller's arrays.
            if not helper.cancel():
                helper.exception()
        raise
    if errors:
        raise errors[min(errors)]
    return results
