"""Collects, prints and saves the rows of every benchmark.

To add a part, write bench/bench_NAME.py. Each test function in it is one table, titled by the
first line of its docstring and saved as results/FUNCTION.json. It adds rows with `race(cell)`,
or with `record(row)` for anything else (tables.py describes a row):

    def test_queries(record):
        '''Queries on a fitted model'''
        record({"case": "filter", "seconds": best_times({"fasthmm": Call(work)})})
"""

import json
from collections.abc import Callable
from typing import Any

import pytest

from bench import machine
from bench.cells import HMMLEARN, Cell, Rival, Row, estimator_call, measure
from bench.tables import RESULTS, markdown, summary
from bench.timing import silence

TABLES: dict[str, dict[str, Any]] = {}


@pytest.fixture
def record(request: pytest.FixtureRequest) -> Callable[[Row], None]:
    silence()
    name = request.function.__name__.removeprefix("test_")
    title = (request.function.__doc__ or name).splitlines()[0]
    return lambda row: TABLES.setdefault(name, {"title": title, "rows": []})["rows"].append(row)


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
    complete = exitstatus == pytest.ExitCode.OK and not config.option.keyword
    for name, table in TABLES.items():
        terminalreporter.section(table["title"])
        terminalreporter.line(f"{markdown(table['rows'])}\n\n{summary(table['rows'])}")
        path = RESULTS / (f"{name}.json" if complete else f"partial/{name}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"machine": machine.describe(), **table}, indent=1) + "\n")
        terminalreporter.line(f"Saved {path}")
