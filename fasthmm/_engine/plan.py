"""How rows are divided into lanes, blocks and tasks. It never depends on the thread count."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fasthmm._engine.threads import count_threads
from fasthmm._simd import layout
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array

_CACHE_BYTES = 3 * 2**20  # A block of this size stays cached, yet outweighs its Python calls.
_TASK_NANOSECONDS = 1.1e5  # Less work is not worth waking a thread for.
_MOST_TASKS = 64
_STATISTICS_BYTES = 96 * 2**20  # Of all tasks together.
_STEPS_PER_BURN_IN = 24
_WINDOWS_IN_ALL = 5  # Of the largest size, in memory at one time.


class Demand(NamedTuple):
    """What a job needs."""

    n_rows: int
    row_bytes: int
    row_cost: float  # Nanoseconds.
    statistics_bytes: int  # Of one task.
    budget: int  # Bytes for one window.
    most_steps: int  # The longest window, burn-in included, that the budget allows.
    longest_burn_in: int  # Past this a sequential scan is quicker, or the windows are too large.


@lru_cache(maxsize=32)
def make_demand(
    n_rows: int, n_states: int, row_bytes: int, row_cost: float, statistics_bytes: int
) -> Demand:
    budget = min(max(n_states * 2**18, 32 * 2**20), 256 * 2**20)
    most_steps = max(budget // (row_bytes * LANES), 1)
    longest_burn_in = min(3 * n_rows // (2 * LANES), most_steps // 3)
    return Demand(
        n_rows, row_bytes, row_cost, statistics_bytes, budget, most_steps, longest_burn_in
    )


class Plan(NamedTuple):
    """Block b gives its lanes the rows between `cuts[b * LANES : (b + 1) * LANES + 1]`."""

    cuts: Array
    steps: list[int]  # Of the longest lane in each block.
    tasks: list[range]  # Of blocks.


def limit_threads(demand: Demand, n_steps: int, n_jobs: int | None) -> int:
    """As many threads as can hold a window each within the budget, and two in any case."""
    window_bytes = demand.row_bytes * LANES * n_steps
    return min(count_threads(n_jobs), max(_WINDOWS_IN_ALL * demand.budget // window_bytes, 2))


def _count_tasks(demand: Demand, burn_in: int) -> int:
    work = demand.n_rows * demand.row_cost / max(_TASK_NANOSECONDS, 2 * demand.statistics_bytes)
    by_work = max(min(work, 2), work / 8)  # Short tasks would spend their time on the GIL.
    by_memory = _STATISTICS_BYTES / max(demand.statistics_bytes, 1)
    by_burn_in = demand.n_rows / (LANES * _STEPS_PER_BURN_IN * max(burn_in, 1))
    most = min(by_work, max(min(by_memory, by_burn_in), 2), _MOST_TASKS)
    return 2 ** int(math.log2(max(most, 1)))  # A power of two keeps most machines evenly busy.


@lru_cache(maxsize=32)
def even_plan(demand: Demand, burn_in: int = 0, least_steps: int = 1) -> Plan:
    """Lanes of one length, wherever the sequences begin."""
    n_rows, n_tasks = demand.n_rows, _count_tasks(demand, burn_in)
    cached_steps = _CACHE_BYTES // (demand.row_bytes * LANES)
    # With many states nothing stays cached, and longer windows fill the register tiles.
    steps = max(cached_steps, _STEPS_PER_BURN_IN * burn_in, min(8 * cached_steps + 4, 64))
    # Room to double the burn-in spares starting all over when one of many boundaries fails.
    n_burn_ins = 4 if demand.most_steps >= 10 * burn_in else 2
    steps = max(min(steps, demand.most_steps - n_burn_ins * burn_in), least_steps)
    n_blocks = -(-n_rows // (steps * LANES * n_tasks)) * n_tasks
    steps = -(-n_rows // (n_blocks * LANES))
    n_blocks = -(-n_rows // (steps * LANES))
    n_tasks = min(n_tasks, n_blocks)
    firsts = [task * n_blocks // n_tasks for task in range(n_tasks + 1)]
    cuts = np.minimum(np.arange(n_blocks * LANES + 1) * steps, n_rows)
    return Plan(cuts, [steps] * n_blocks, list(map(range, firsts, firsts[1:])))


@lru_cache(maxsize=256)
def single_block_cuts(n_rows: int) -> Array:
    """Lanes of one length for all rows. The result is cached, so it must not be changed."""
    return np.minimum(np.arange(LANES + 1) * -(-n_rows // LANES), n_rows)


def scan_plan(demand: Demand) -> Plan:
    """Lanes long enough that the vectors kept at their ends take no more room than a block."""
    return even_plan(demand, 0, math.isqrt(demand.n_rows // LANES) + 1)


def whole_plan(demand: Demand, bounds: Array, least_steps: int, most_padding: float) -> Plan | None:
    """Lanes of whole sequences, which need no burn-in, if they are full enough and fit."""
    n_sequences = len(bounds) - 1
    if n_sequences * most_padding < LANES:
        return None
    wanted, steps, tasks = even_plan(demand, 0, min(least_steps, demand.most_steps // 2 + 1))
    cuts, longest = np.empty(len(wanted), np.int64), np.empty(len(steps), np.int64)
    n_padded_rows, most_steps = layout.cut_between_sequences(bounds, wanted, cuts, longest)
    if n_padded_rows > most_padding * demand.n_rows or most_steps > demand.most_steps:
        return None
    steps = longest.tolist()
    if 0 in steps:
        tasks = [task for task in tasks if any(steps[task.start : task.stop])]
    return Plan(cuts, steps, tasks)
