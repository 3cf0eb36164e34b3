"""Parameters and settings as users hold them."""

import dask.array
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fasthmm
from fasthmm._data import checks


class Variable:
    """Gives its array on request, as a netCDF variable does."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


HOLDERS = {
    "array": lambda table: table,
    "object": Variable,
    "dask": dask.array.from_array,
    "rows": list,
    "dask rows": lambda table: list(dask.array.from_array(table)),
    "rows of objects": lambda table: tuple(map(Variable, table)),
    "entries": lambda table: [list(row) for row in table],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_masked_entries_are_refused_and_an_empty_mask_is_not(holder):
    hold, table = HOLDERS[holder], np.ma.array([[0.5, 0.5], [0.2, 0.8]], mask=False)
    floats = checks.as_floats(hold(table), "transmat")
    assert type(floats) is np.ndarray
    assert_array_equal(floats, table.data)
    table[1, 0] = np.ma.masked
    with pytest.raises(ValueError, match=r"transmat .*masked entries"):
        fasthmm.forward([1, 0], hold(table), table.data)
    with pytest.raises(ValueError, match=r"log_emission .*masked entries"):
        fasthmm.forward([1, 0], table.data, hold(table))


def test_a_number_past_the_range_of_floats_is_named():
    with pytest.raises(ValueError, match="prior must be an array of real numbers"):
        checks.as_floats([10**400], "prior")


def test_a_legacy_source_seeds_a_generator_with_four_draws():
    expected = np.random.default_rng(np.random.RandomState(1).randint(2**31, size=4))
    assert checks.read_random_state(np.random.RandomState(1)).random() == expected.random()
