"""Scans of a table find one odd value wherever it lies."""

import numpy as np
import pytest

from fasthmm._data import dataset

LAYOUTS = {
    "rows": lambda table: table,
    "columns": np.asfortranarray,
    "reversed": lambda table: table[::-1],
    "every other row": lambda table: table[::2],
    "two columns": lambda table: table[:, 1:3],
    "most columns": lambda table: table[:, 1:],
    "most rows, by column": lambda table: np.asfortranarray(table)[1:],
}


def tables(layout, dtype, odd):
    """Whole numbers, with `odd` at the first, the last and some random places in turn."""
    rng = np.random.default_rng(0)
    table = LAYOUTS[layout](rng.integers(10, 50, (75, 7)).astype(dtype))
    shown = table.view()
    shown.flags.writeable = False
    for place in [0, table.size - 1, *rng.integers(table.size, size=10)]:
        kept, table.flat[place] = table.flat[place], odd
        yield shown
        table.flat[place] = kept


@pytest.fixture(params=[200, dataset._PIECE_BYTES], autouse=True)
def _piece_bytes(request, monkeypatch):
    monkeypatch.setattr(dataset, "_PIECE_BYTES", request.param)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("odd", [-3, 99, np.nan, np.inf])
def test_ranges(layout, odd):
    for table in tables(layout, type(odd), odd):
        expected = (not np.isfinite(table).all(), np.nanmin(table), np.nanmax(table))
        assert dataset.find_range(table, 2) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("odd", [7.0, 7.5, -0.25, 1e300, np.nan])
def test_fractions(layout, odd):
    for table in tables(layout, float, odd):
        assert dataset.has_fractions(table) == (odd % 1 > 0)
