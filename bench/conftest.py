"""Collects, prints and saves the rows of every benchmark.

To add a part, write bench/bench_NAME.py. Each test function in it is one table, titled by the
first line of its docstring and saved as results/FUNCTION.json. It adds rows with `race(cell)`,
or with `record(row)` for anything else (tables.py describes a row):

    def test_queries(record):
        '''Queries on a fitted model'''
        record({"case": "filter", "seconds": best_times({"fasthmm": Call(work)})})

A race against an R package is marked `@pytest.mark.r("PACKAGE")`, and `make bench-peers` runs it.
"""

import json
import shutil
import subprocess
from collections.abc import Callable
from typing import Any

import pytest

from bench import machine
from bench.cells import HMMLEARN, Cell, Rival, Row, estimator_call, measure
from bench.tables import FEW_ROWS, RESULTS, markdown, summary
from bench.timing import silence

TABLES: dict[str, dict[str, Any]] = {}


def pytest_runtest_setup(item: pytest.Item) -> None:
    for mark in item.iter_markers("r"):
        if not shutil.which("Rscript"):
            pytest.skip("Rscript is absent")
        command = ["Rscript", "-e", f"library({mark.args[0]})"]
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip(f"R lacks {mark.args[0]}")


@pytest.fixture
def record(request: pytest.FixtureRequest) -> Callable[[Row], None]:
    silence()
    name = request.function.__name__.removeprefix("test_")
    title = (request.function.__doc__ or name).splitlines()[0]
    table = {"title": title, "file": request.path.name, "rows": []}
    return lambda row: TABLES.setdefault(name, table)["rows"].append(row)


@pytest.fixture
def race(record: Callable[[Row], None], benchmark: Any) -> Callable[..., Row]:
    """Measure a cell. pytest-benchmark gets it too, for --benchmark-save and -compare."""

    def run(cell: Cell, rivals: dict[str, Rival] = HMMLEARN) -> Row:
        benchmark.extra_info = row = measure(cell, rivals)
        record(row)
        call = estimator_call(cell)
        benchmark.pedantic(call.run, setup=call.reset, rounds=3)
        return row

    return run


def pytest_terminal_summary(terminalreporter: Any, exitstatus: int, config: pytest.Config) -> None:
    # A filtered or failing run would leave a table without its bad cells.
    ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    reports = terminalreporter.getreports("failed") + terminalreporter.getreports("error")
    failed = {report.location[2].split("[")[0].removeprefix("test_") for report in reports}
    for name, table in TABLES.items():
        terminalreporter.section(table["title"])
        terminalreporter.line(markdown(table["rows"]))
        if len(table["rows"]) > FEW_ROWS:
            terminalreporter.line(f"\n{summary(table['rows'])}")
        complete = ended and not config.option.keyword and name not in failed
        path = RESULTS / (f"{name}.json" if complete else f"partial/{name}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"machine": machine.describe(), **table}, indent=1) + "\n")
        terminalreporter.line(f"Saved {path}")
