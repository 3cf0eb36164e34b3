"""Column names count in every table that has them, and masks wherever they come from."""

import subprocess
import sys
from collections import deque, namedtuple
from decimal import Decimal

import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import fasthmm
from fasthmm import HMM, GaussianHMM, plot
from fasthmm._data import read_dataset, read_labels, read_lengths, read_weights
from fasthmm._data.arguments import StateNames
from fasthmm._data.tables import column_names
from fasthmm.emissions import Categorical, Gaussian, Independent

pytestmark = pytest.mark.filterwarnings("error", "ignore::sklearn.exceptions.ConvergenceWarning")

NAN = np.nan
x = np.random.default_rng(0).normal(3.0 * (np.arange(60) // 10 % 2))
FRAME = pd.DataFrame({"a": x, "b": 50 - 10 * x[::-1]})
SWAPPED = FRAME[["b", "a"]]


def named(frame):
    return namedtuple("Named", frame.columns)


def arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


TABLES = {
    "pandas": lambda f: f,
    "polars": pl.from_pandas,
    "lazy polars": lambda f: pl.from_pandas(f).lazy(),
    "polars structs": lambda f: pl.from_pandas(f).to_struct(),
    "arrow": arrow,
    "arrow with an index": lambda f: pa.Table.from_pandas(f, preserve_index=True),
    "arrow batch": lambda f: arrow(f).to_batches()[0],
    "arrow structs": lambda f: arrow(f).to_struct_array(),
    "dask": lambda f: dd.from_pandas(f, npartitions=2),
    "structured": lambda f: f.to_records(index=False),
    "masked structured": lambda f: np.ma.array(np.asarray(f.to_records(index=False))),
    "records": lambda f: list(f.to_records(index=False)),
    "named arrays": lambda f: named(f)(*(f[c].to_numpy() for c in f)),
    "named lists": lambda f: named(f)(*(f[c].tolist() for c in f)),
    "named tuples": lambda f: list(map(named(f)._make, f.to_numpy().tolist())),
    "itertuples": lambda f: list(f.itertuples(index=False)),
    "dicts": lambda f: f.to_dict("records"),
}
every_table = pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)

ROWS = {
    "named tuple": lambda f, t: list(f.itertuples(index=False))[t],
    "with its index": lambda f, t: list(f.itertuples())[t],
    "dict": lambda f, t: f.iloc[t].to_dict(),
    "series": lambda f, t: f.iloc[t],
    "record": lambda f, t: f.to_records(index=False)[t],
}


@pytest.fixture(scope="module")
def model():
    return GaussianHMM(2, random_state=0, n_init=1).fit(FRAME)


@pytest.fixture(scope="module")
def driven():
    return HMM(2, Gaussian(), random_state=0, n_init=1, n_iter=3).fit(x, covariates=FRAME)


@every_table
def test_names_are_learnt_and_matched(make, model):
    assert column_names(make(SWAPPED)) == read_dataset(make(SWAPPED)).schema.columns == ("b", "a")
    assert model.score(make(SWAPPED)) == pytest.approx(model.score(FRAME))
    parts = [make(SWAPPED[:25]), make(FRAME[25:])]
    assert model.score(parts) == pytest.approx(model.score(FRAME, [25, 35]))
    with pytest.raises(ValueError, match=r"\['a', 'c'\], but the model has \['a', 'b'\]"):
        model.score(make(FRAME.rename(columns={"b": "c"})))


@pytest.mark.parametrize(
    "value", [x, [1], [[1]], (), None, 1.0, FRAME.a, pa.array([1]), [FRAME], object(), {"a": 1}]
)
def test_what_has_no_names(value):
    assert column_names(value) is None


@every_table
def test_covariates(make, driven):
    expected = driven.score(x, [25, 35], covariates=FRAME)
    for covariates in make(SWAPPED), [make(SWAPPED[:25]), make(FRAME[25:])]:
        assert driven.score(x, [25, 35], covariates=covariates) == pytest.approx(expected)


@every_table
def test_blocks_in_a_stream(make, model):
    assert_allclose(model.stream().update(make(SWAPPED)), model.filter(FRAME))


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_rows_in_a_stream(row, model, driven):
    stream = model.stream()
    assert_allclose([stream.update(row(SWAPPED, t)) for t in range(4)], model.filter(FRAME[:4]))
    with pytest.raises(ValueError, match="but the model has"):
        stream.update(row(FRAME.rename(columns={"b": "c"}), 0))
    stream = driven.stream()
    found = [stream.update(x[t], row(SWAPPED, t)) for t in range(4)]
    assert_allclose(found, driven.filter(x[:4], covariates=FRAME[:4]))


@every_table
def test_independent_takes_its_columns_and_leaves_the_rest(make):
    family = Independent({"a": Gaussian(), "s": Categorical()})
    frame = FRAME.assign(s=np.where(x > 1, "hi", "lo"), b=np.inf)[["s", "b", "a"]]
    expected = family.read(frame[["s", "a"]], None, None)
    for X in make(frame), deque([make(frame[:25]), make(frame[25:])]):
        data = family.read(X, None, None)
        assert data.schema.columns == ("s", "a")
        assert_array_equal(data.values, expected.values)


@every_table
def test_items_of_a_bag(make, model):
    parts = [make(FRAME[:25]), make(SWAPPED[25:])]
    # Items are made in the workers, since Dask would take lists and tuples apart.
    bag = db.from_sequence([0, 1], npartitions=2).map(lambda at: parts[at])
    assert model.score(bag) == pytest.approx(model.score(FRAME, [25, 35]))
    paths = model.predict(bag).compute(scheduler="sync")
    assert list(map(len, paths)) == [25, 35]
    assert_array_equal(np.concatenate(paths), model.predict(FRAME, [25, 35]))
    fitted = GaussianHMM(1, n_iter=1).fit(bag)
    assert list(fitted.feature_names_in_) == ["a", "b"]
    assert_allclose(fitted.means_[0], FRAME.mean())


def test_rows_of_several_kinds_go_by_name():
    rows = [{"a": 1, "b": 2}, {"b": 4, "a": 3}, named(SWAPPED)(6, 5), (7, 8)]
    assert read_dataset(rows).values.ravel().tolist() == list(range(1, 9))
    nested = [[row for _, row in frame.iterrows()] for frame in (FRAME, SWAPPED)]
    assert_array_equal(read_dataset(nested).values, np.vstack([FRAME, FRAME]))
    with pytest.raises(ValueError, match=r"row 1 of X has the columns \['a'\]"):
        read_dataset([{"a": 1, "b": 2}, {"a": 3}])


def test_the_index_from_itertuples_is_never_data(model):
    assert model.score(list(SWAPPED.itertuples())) == pytest.approx(model.score(FRAME))
    for X in list(FRAME.itertuples()), [list(FRAME.itertuples())] * 2:
        with pytest.raises(ValueError, match="index=False"):
            read_dataset(X)
    frame = FRAME.rename(columns={"a": "Index"})
    rows = list(frame.itertuples(index=False))
    assert_array_equal(read_dataset(rows, schema=read_dataset(frame).schema).values, frame)


@pytest.mark.parametrize("index", [False, True])
def test_names_that_a_named_tuple_cannot_hold(index):
    for names in [0, 1], ["wind speed", "b"]:
        frame = FRAME.set_axis(names, axis=1)
        schema = read_dataset(frame).schema
        assert_array_equal(read_dataset(list(frame.itertuples(index)), schema=schema).values, frame)
        learnt = read_dataset(list(frame.itertuples(index=False))).schema
        assert_array_equal(read_dataset(frame, schema=learnt).values, frame)
    with pytest.raises(ValueError, match="but the model has"):
        read_dataset(list(frame.iloc[:, ::-1].itertuples(index)), schema=schema)


def test_named_tuples_that_are_not_columns():
    Pair = namedtuple("Pair", "first second")
    assert read_dataset(Pair(FRAME, SWAPPED[:5])).lengths.tolist() == [60, 5]
    assert read_dataset(Pair(np.arange(3), np.arange(3)), one_column=True).n_sequences == 2
    assert read_dataset(Pair(1, 2)).values.tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="differ in shape"):
        read_dataset(Pair(x, x[1:]))


def test_repeated_names_in_pandas():
    frame = pd.concat([pd.Series([1], name="x"), pd.Series([2.5], name="x")], axis=1)
    assert read_dataset(frame).values.tolist() == [[1, 2.5]]


@pytest.mark.parametrize("items", [[1, None, 0], [True, None, False], ["b", None, "a"]])
@pytest.mark.parametrize(
    "make",
    [
        pa.array,
        lambda items: pa.chunked_array([items[:2], items[2:]]),
        lambda items: pa.array(items).dictionary_encode(),
        lambda items: pa.array(items).dictionary_encode("encode"),
        lambda items: pa.table({"x": pa.array(items).dictionary_encode()}),
        lambda items: dd.from_pandas(pd.Series(pd.array(items)), npartitions=2),
    ],
)
def test_columns_with_nulls(make, items):
    assert_array_equal(read_dataset(make(items)).values, [[1], [NAN], [0]])
    assert read_dataset([make(items)] * 2, one_column=True).lengths.tolist() == [3, 3]


@pytest.mark.parametrize("make", [pa.array, lambda series: dd.from_pandas(series, npartitions=2)])
def test_declared_categories_keep_their_order(make):
    series = pd.Series(pd.Categorical(["hi", None, "lo"], ["lo", "mid", "hi"], ordered=True))
    for X in make(series), [make(series)]:
        data = read_dataset(X, one_column=True)
        assert data.schema.symbols[0].tolist() == ["lo", "mid", "hi"]
        assert_array_equal(data.values.ravel(), [2, NAN, 0])


@pytest.mark.parametrize("make", [pa.array, pl.Series])
def test_decimals_become_the_nearest_float(make):
    assert_array_equal(read_dataset(make([Decimal("0.3"), None])).values, [[0.3], [NAN]])


def test_lists_and_arrays_do_not_import_narwhals():
    code = (
        "import sys; from fasthmm._data import read_dataset; import numpy as np;"
        "[read_dataset(X) for X in ([1], [[1]], ['a', None], np.ones(2), [np.ones((2, 2))])];"
        "assert 'narwhals' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


class Variable:
    """Gives a masked array, as a netCDF4 variable does."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


MASKS = {
    "array": lambda m: m,
    "variable": Variable,
    "dask": lambda m: da.from_array(m, chunks=2, asarray=False),
    "list": list,
    "list of 0-d arrays": lambda m: [m[at, ...] for at in range(len(m))],
    "structured": lambda m: m.view([("x", m.dtype)]),
}
every_mask = pytest.mark.parametrize("hold", MASKS.values(), ids=MASKS)
FLAT = {name: hold for name, hold in MASKS.items() if name != "structured"}
every_flat_mask = pytest.mark.parametrize("hold", FLAT.values(), ids=FLAT)


def masked(*values):
    """The second value is masked, and would pass for a good one."""
    return np.ma.array(values, mask=np.arange(len(values)) == 1)


@every_mask
def test_masked_observations_are_missing(hold):
    X = hold(masked(1, 9, 0))
    assert_array_equal(read_dataset(X).values.ravel(), [1, NAN, 0])
    data = read_dataset([X, np.array([4])], one_column=True)
    assert_array_equal(data.values.ravel(), [1, NAN, 0, 4])


def test_a_fit_never_sees_the_fill_value():
    values = np.where(np.arange(60) % 7, x, -9999)
    fitted = GaussianHMM(1).fit(Variable(np.ma.masked_equal(values, -9999)))
    assert fitted.means_.item() == pytest.approx(values[values > -9999].mean())


def test_masked_rows_and_records():
    table = masked(1.0, 9, 2, 3).reshape(2, 2)
    records = table.view([("a", float), ("b", float)]).ravel()
    nested = [[list(table)], [list(map(Variable, table))], [Variable(table)], table[None]]
    for X in [*nested, list(map(list, table)), records, list(records), Variable(records)]:
        assert_array_equal(read_dataset(X).values, [[1, NAN], [2, 3]])
    with pytest.raises(ValueError, match=r"pass np\.ma\.stack"):
        read_dataset(list(table))


@every_mask
def test_masked_states_are_unknown(hold):
    assert read_labels(hold(masked(1, 1, 0)), np.array([0, 3]), StateNames(2)).tolist() == [
        1,
        -1,
        0,
    ]
    parts = [hold(masked(1, 1)), [0]]
    assert read_labels(parts, np.array([0, 2, 3]), StateNames(2)).tolist() == [1, -1, 0]


@every_flat_mask
def test_masks_are_refused_where_nothing_can_be_missing(hold, driven):
    ones = hold(masked(1, 1, 1))
    for call, message in [
        (lambda: read_lengths(ones, 3), "lengths .* position 1"),
        (lambda: read_weights(ones, 3), "sample_weight .* position 1"),
        (lambda: fasthmm.segments(ones), "missing value at position 1"),
        (lambda: fasthmm.match_states(hold(masked(*"aba")), [0, 1, 0]), "missing value at pos"),
        (lambda: driven.score(x[:3], covariates=named(FRAME)(ones, x[:3])), "row 1, column 'a'"),
        (lambda: plot.states(None, ones, ax=Figure().gca()), "missing values"),
        (lambda: plot.states(None, [0] * 3, index=ones, ax=Figure().gca()), "index .* row 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@every_flat_mask
def test_masks_in_a_stream_and_in_a_bag(hold, model):
    stream, row = model.stream(), hold(masked(1.0, -9999))
    found = [stream.update([1.0, 40.0]), stream.update(row)]
    assert_allclose(found, model.filter([[1, 40], [1, NAN]]))
    bag = db.from_sequence([0]).map(lambda _: [row, row])
    assert model.score(bag) == pytest.approx(model.score([[1, NAN]] * 2))


@pytest.mark.parametrize("hold", [np.ma.array, Variable, list, lambda m: list(map(list, m))])
def test_array_functions_refuse_masked_densities(hold):
    with pytest.raises(ValueError, match=r"log_emission .*masked"):
        fasthmm.forward([0.5, 0.5], np.eye(2), hold(masked(0.0, -9, 0, 0).reshape(2, 2)))


@every_mask
def test_a_masked_value_is_a_gap_in_a_plot(hold):
    ax = plot.states(hold(masked(1, 9, 0)), [0, 0, 1], ax=Figure().gca())
    assert_array_equal(ax.lines[0].get_ydata(), [1, NAN, 0])
