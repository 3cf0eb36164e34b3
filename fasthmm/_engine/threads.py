"""Run numbered tasks on a shared pool, so that neither results nor errors depend on timing."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue
from threading import Lock, Thread, local
from typing import Any, TypeVar

from fasthmm._engine.cores import usable_cores

Result = TypeVar("Result")
Poll = Callable[[], None]  # Raises if the task that calls it is no longer wanted.

_MOST_THREADS = max(os.cpu_count() or 1, 2)


class _Cancelled(Exception):
    pass


class _Pool:
    """Helper threads. An executor's futures would take as long as a small task."""

    def __init__(self) -> None:
        self.offers: SimpleQueue[tuple[Callable[[], None], Lock]] = SimpleQueue()
        self.threads: list[Thread] = []

    def offer(self, work: Callable[[], None], locks: list[Lock]) -> None:
        """For each lock, a helper will run `work` while holding it."""
        while len(self.threads) < len(locks):
            thread = Thread(target=self._serve, name="fasthmm", daemon=True)
            thread.start()
            self.threads.append(thread)
        for lock in locks:
            self.offers.put((work, lock))

    def _serve(self) -> None:
        _role.shares_work = True
        while True:
            work, lock = self.offers.get()
            with lock:
                work()
            del work  # It holds the caller's data.


_pool = cache(_Pool)


class _Role(local):
    shares_work = False  # Whether this thread is one of several that run the tasks of a call.
    turn: tuple[Lock, Poll] | None = None  # The lock that it holds, if it is `taking_turns`.


_role = _Role()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


def count_threads(n_jobs: int | None) -> int:
    """Within a task the usable cores are all taken, and a helper would not see their limits."""
    if n_jobs is not None and n_jobs > 0:
        return n_jobs
    return 1 if _role.shares_work else max(usable_cores() + 1 + (n_jobs or -1), 1)


def keep_going() -> None:
    """The poll of a task that runs in the caller's thread, where Ctrl-C arrives by itself."""


@contextmanager
def taking_turns(lock: Lock, poll: Poll) -> Iterator[None]:
    """Hold `lock` except for what runs `out_of_turn`, for tasks that are mostly Python.

    Otherwise they would pass the GIL back and forth at each small kernel, which takes longer than
    the kernel does.
    """
    outer = _role.turn
    _await_turn(lock, poll)
    try:
        yield
    finally:
        if _role.turn is not None:  # Or the wait for it was interrupted.
            lock.release()
        _role.turn = outer


def _await_turn(lock: Lock, poll: Poll) -> None:
    while not lock.acquire(timeout=0.05):  # Python sees a signal only when its main thread wakes.
        poll()
    _role.turn = lock, poll


def out_of_turn(work: Callable[..., Result], *arguments: Any) -> Result:
    """`work(*arguments)`, during which another thread may have its turn. An error ends ours."""
    if (turn := _role.turn) is None:
        return work(*arguments)
    lock, poll = turn
    poll()
    _role.turn = None
    lock.release()
    result = work(*arguments)
    _await_turn(lock, poll)
    return result


def _wait_for(locks: list[Lock]) -> None:
    """A helper that has not begun by now will find no task left."""
    for lock in locks:
        with lock:
            pass


def run_tasks(task: Callable[[int, Poll], Result], count: int, n_jobs: int | None) -> list[Result]:
    """`[task(0, poll), task(1, poll), ...]`. Of several errors, the first task's is raised."""
    n_threads = 1 if count == 1 else min(count_threads(n_jobs), count)
    if n_threads == 1:
        return [task(index, keep_going) for index in range(count)]

    results: list[Any] = [None] * count
    errors: dict[int, BaseException] = {}
    failed = [count]  # Tasks past the least of these are cancelled.
    # Tasks that run together lie far apart. Neighbours would fault on the same huge page of a new
    # result, and each have it cleared.
    stretch = -(-count // n_threads)
    waiting = deque(sorted(range(count), key=lambda index: index % stretch))

    def work() -> None:
        def poll() -> None:
            if index > min(failed):
                raise _Cancelled

        while True:
            try:
                index = waiting.popleft()  # Safe without the GIL, unlike a shared iterator.
            except IndexError:
                return
            if index > min(failed):
                continue
            try:
                results[index] = task(index, poll)
            except BaseException as error:
                is_interrupt = not isinstance(error, Exception)
                errors[-1 if is_interrupt else index] = error
                failed.append(-1 if is_interrupt else index)

    locks = [Lock() for _ in range(min(n_threads, _MOST_THREADS) - 1)]
    shared_before = _role.shares_work
    try:
        _role.shares_work = True
        _pool().offer(work, locks)
        work()
        _wait_for(locks)
    except BaseException:
        failed.append(-1)
        _wait_for(locks)  # Helpers may still be writing into the caller's arrays.
        raise
    finally:
        _role.shares_work = shared_before
    if errors:
        raise errors[min(errors)]
    return results
