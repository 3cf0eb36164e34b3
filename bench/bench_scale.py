import logging
import sys
from time import perf_counter

import dask.bag
import numpy as np
import pytest
from distributed import Client, LocalCluster

from bench.footprint import make_model, measure
from bench.machine import CORES
from bench.tables import duration, times
from fasthmm._fit.monitor import ConvergenceMonitor

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")

STATES, LENGTH, PARTITIONS, ITERATIONS = 16, 10_000, 4, 6


@linux_only
@pytest.mark.parametrize("steps", [10**6, 10**7, 10**8])
@pytest.mark.parametrize("operation", ["score", "fit"])
def test_length(record, operation, steps):
    """One sequence of uint8 symbols in a memory map, 16 states"""
    found = measure(operation, "categorical", "mixing", steps, 1, STATES)
    record(
        {
            "case": f"{'EM step' if operation == 'fit' else operation}, {steps:,} steps",
            "seconds": {"fasthmm": found["seconds"]},
            "ns a step": round(1e9 * found["seconds"] / steps, 1),
            "MB beyond the input": round(found["MB"]),
        }
    )


@linux_only
def test_chromosome(record):
    """Viterbi on a simulated chromosome, from one uint8 memory map into another"""
    bases, states = 250_000_000, 8
    found = measure("predict", "categorical", "mixing", bases, 1, states)
    record(
        {
            "case": f"{bases:,} bases, {states} states",
            "seconds": {"fasthmm": found["seconds"]},
            "MB beyond input and path": round(found["MB"]),
            "peak MB of the process": round(found["peak MB"]),
        }
    )


class Stopwatch(ConvergenceMonitor):
    """Times whole iterations, apart from the reading of the data that comes before them."""

    def __init__(self):
        super().__init__(tol=0, n_iter=ITERATIONS, verbose=False)
        self.times = []

    def report(self, log_prob):
        super().report(log_prob)
        self.times.append(perf_counter())


def iteration_seconds(X):
    model = make_model("categorical", "mixing", STATES).set_params(n_iter=ITERATIONS, n_jobs=1)
    model.monitor_ = Stopwatch()
    return float(np.diff(model.fit(X).monitor_.times).min())


def simulate(seed):
    return make_model("categorical", "mixing", STATES).sample(LENGTH, seed)[0].astype(np.uint8)


@pytest.fixture(scope="module")
def clusters():
    settings = {
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "silence_logs": logging.CRITICAL,
    }
    with LocalCluster(n_workers=1, **settings) as one, LocalCluster(n_workers=2, **settings) as two:
        yield one, two


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
@pytest.mark.parametrize("steps", [40_000, 400_000, 4_000_000, 20_000_000])
def test_dask(record, clusters, steps):
    """An EM iteration on a local Dask cluster: 16 states, 4 partitions, one thread a worker"""
    bag = dask.bag.range(steps // LENGTH, npartitions=PARTITIONS).map(simulate)
    seconds = {"no Dask, 1 thread": iteration_seconds(bag.compute(scheduler="sync"))}
    for name, cluster in zip(("1 worker", "2 workers"), clusters, strict=True):
        with Client(cluster):
            seconds[name] = iteration_seconds(bag)
    alone, one, two = seconds.values()
    record(
        {"case": f"{steps:,} steps"}
        | {name: duration(value) for name, value in seconds.items()}
        | {"overhead, ms": round(1e3 * (one - alone), 1), "2 workers over 1": times(one / two)}
    )
