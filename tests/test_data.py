"""Observations in every container give the same dataset, or a message that names the cause."""

import io
import pickle
import subprocess
import sys
import tracemalloc
from collections import UserList, deque
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from fasthmm import hmm
from fasthmm._data import read_dataset

A = np.arange(12.0).reshape(6, 2)
NAN = np.nan


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "X",
    [
        *(A.astype(dtype) for dtype in ["u1", "u8", "i2", "f2", "f4", "g", ">f8", ">i4", object]),
        np.asfortranarray(A),
        unaligned(A),
        A.view(np.matrix),
        np.ma.array(A),
        A.tolist(),
        tuple(map(tuple, A)),
        [[Decimal(a), b] for a, b in A],
        np.rec.fromarrays(A.T, names="a,b"),
        pd.DataFrame(A),
        pd.DataFrame(A).astype({0: "Int64"}),
        pl.DataFrame(A),
        pl.DataFrame(A, schema=["a", "b"]).cast({"a": pl.Int128, "b": pl.Decimal(9, 2)}),
    ],
)
def test_containers_of_rows(X):
    data = read_dataset(X, [2, 4])
    assert_array_equal(data.values, A)
    assert type(data.values) is np.ndarray
    assert data.values.dtype.isnative and data.values.dtype.char not in "egO"
    assert data.values.flags.aligned and not data.values.flags.writeable
    assert (data.low, data.high, data.has_missing) == (0, 11, False)
    assert (data.n_rows, data.n_columns, data.n_sequences) == (6, 2, 2)


@pytest.mark.parametrize("make", [list, tuple, np.array, pd.Series, pd.Index, pd.array, pl.Series])
@pytest.mark.parametrize("items", [[1, 0, 1], [True, False, True], ["b", "a", "b"]])
def test_containers_of_one_column(make, items):
    data = read_dataset(make(items))
    assert data.values.tolist() == [[1], [0], [1]] and data.values.dtype != bool


@pytest.mark.parametrize("cut", [2, 3])
@pytest.mark.parametrize("make", [np.array, np.ma.array, pd.DataFrame, np.ndarray.tolist])
@pytest.mark.parametrize("outer", [list, lambda items: np.fromiter(items, object)])
def test_lists_of_sequences(cut, make, outer):
    data = read_dataset(outer([make(A[:cut]), make(A[cut:])]))
    assert_array_equal(data.values, A)
    assert data.bounds.tolist() == [0, cut, 6] and data.bounds.dtype == np.int64


def test_three_dimensions():
    data = read_dataset(A.reshape(2, 3, 2))
    assert data.lengths.tolist() == [3, 3] and np.shares_memory(data.values, A)
    with pytest.raises(ValueError, match="lengths must be None"):
        read_dataset(A.reshape(2, 3, 2), [3, 3])


@pytest.mark.parametrize("second", [[2, 3], [2, 3, 4]])
@pytest.mark.parametrize("make", [np.array, pd.Series, pl.Series])
def test_meaning_does_not_depend_on_equal_lengths(second, make):
    X = [make([0, 1]), make(second)]
    assert read_dataset(X, one_column=True).lengths.tolist() == [2, len(second)]
    with pytest.raises(ValueError, match=r"np\.stack.*np\.reshape"):
        read_dataset(X)
    with pytest.raises(ValueError, match="sequence"):
        read_dataset([[0, 1], second], one_column=True)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("ACGT", r"list\(text\)"),
        ([], "empty"),
        ([[]], "empty"),
        (np.empty((0, 2)), "empty"),
        (np.empty((2, 0, 2)), "empty"),
        (pd.DataFrame(), "empty"),
        ([A, A[:0]], "sequence 1 of X is empty"),
        ([A, A[:, :1]], "sequence 1 of X has 1 columns"),
        ([A, 3], "mixes"),
        ([[1], 3], "mixes"),
        ([3, [1]], r"\[1\] at row 1"),
        ([[1, 2], [3]], "row 1 has 1"),
        (None, "not NoneType"),
        ({"a": [1]}, "could be columns or sequences"),
        ({1, 2}, "not set"),
        (np.zeros((1, 1, 1, 1)), "three dimensions"),
        (scipy.sparse.csr_array(A), "sparse"),
        ([scipy.sparse.csr_matrix(A)], "sparse"),
        (A + 1j, "real numbers"),
        ([1, 2j], "2j at row 1"),
        ([1, 10**400], "range of float64.*row 1"),
        (pd.DataFrame({"x": [1], "day": pd.to_datetime(["2020-01-01"])}), "column 'day'"),
        ([A, A.astype("M8[ns]")], "datetime64"),
        (["a", 1], "1 at row 1"),
        ([np.array([["a"]]), np.array([[1]])], "1 at row 1"),
        ([A, np.array([[NAN, -np.inf]])], r"-inf at row 6, column 1 \(row 0 of sequence 1\)"),
        (pd.DataFrame({"x": [1, np.inf]}), "inf at row 1, column 'x'"),
        ([pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})], r"sequence 1 .*\['b'\]"),
    ],
)
def test_refusals(X, message):
    with pytest.raises(ValueError, match=message):
        read_dataset(X)


@pytest.mark.parametrize(
    "X",
    [
        *([1, marker, 0] for marker in [NAN, None, pd.NA, np.ma.masked]),
        *(["b", marker, "a"] for marker in [NAN, None, pd.NA, np.ma.masked]),
        *(np.ma.array(x, mask=[0, 1, 0]) for x in [[1, 9, 0], [1, np.inf, 0], ["b", "z", "a"]]),
        [np.ma.array([[1], [9]], mask=[0, 1]), np.array([[0]])],
        *(pd.Series([1, None, 0], dtype=dtype) for dtype in ["Int8", "Float32", "boolean"]),
        *(pd.Series(["b", None, "a"], dtype=dtype) for dtype in ["str", "string", "category"]),
        np.array(["b", None, "a"], np.dtypes.StringDType(na_object=None)),
        pl.Series([1, None, 0]),
        pl.DataFrame({"x": [True, None, False]}),
        *(pl.Series(["b", None, "a"], dtype=t) for t in [str, pl.Categorical, pl.Enum(["a", "b"])]),
    ],
)
def test_missing_markers(X):
    data = read_dataset(X)
    assert_array_equal(data.values, [[1], [NAN], [0]])
    assert (data.low, data.high, data.has_missing) == (0, 1, True)


def test_all_missing():
    data = read_dataset([None, None])
    assert (data.low, data.high, data.has_missing) == (np.inf, -np.inf, True)


@pytest.mark.parametrize("dtype", ["u1", "?", "f4"])
def test_memory_map_is_never_copied(tmp_path, dtype):
    X = np.memmap(tmp_path / "x", dtype, "w+", shape=8_000_000)
    schema = read_dataset(["a", "b"]).schema
    tracemalloc.start()
    data = read_dataset([X], schema=schema, one_column=True)
    data.require_counts(2)
    n_rows = sum(map(len, data.blocks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert n_rows == len(X) and peak < 2_000_000
    assert np.shares_memory(data.values, X) and X.flags.writeable


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_columns_match_by_name(frame):
    first, swapped = frame({"x": [1.5], "s": ["v"]}), frame({"s": ["u"], "x": [2.5]})
    data = read_dataset([first, swapped])
    assert data.values.tolist() == [[1.5, 1], [2.5, 0]] and data.schema.columns == ("x", "s")
    assert read_dataset(swapped, schema=data.schema).values.tolist() == [[2.5, 0]]
    assert read_dataset([[3, "v"]], schema=data.schema).values.tolist() == [[3, 1]]
    with pytest.raises(ValueError, match=r"\['y', 's'\], but the model has \['x', 's'\]"):
        read_dataset(frame({"y": [1], "s": ["u"]}), schema=data.schema)
    with pytest.raises(ValueError, match="has 1 columns"):
        read_dataset([1], schema=data.schema)
    unnamed = read_dataset(A).schema
    assert read_dataset(frame({"b": [1], "a": [2]}), schema=unnamed).values.tolist() == [[1, 2]]


@pytest.mark.parametrize("dtype", ["S", "U", ">U3", "T", object])
@pytest.mark.parametrize("words", [list("TGCA"), ["to", "be", "or"], list(map(str, range(300)))])
def test_strings_agree_with_unique(dtype, words):
    X = np.random.default_rng(0).choice(words, 70_000)
    labels, codes = np.unique(X, return_inverse=True)
    data = read_dataset(X.astype(dtype))
    assert_array_equal(data.values[:, 0], codes)
    assert_array_equal(data.schema.symbols[0], labels)


def test_categoricals_keep_their_declared_order_and_match_by_value():
    data = read_dataset(pd.Categorical(["lo", "hi"], ["lo", "mid", "hi"]))
    assert data.values.ravel().tolist() == [0, 2]
    later = pl.Series(["mid", "hi"], dtype=pl.Enum(["unused", "hi", "mid"]))
    assert read_dataset(later, schema=data.schema).values.ravel().tolist() == [1, 2]
    joined = read_dataset([pd.Categorical(["z", None]), later], one_column=True)
    assert joined.schema.symbols[0].tolist() == ["z", "unused", "hi", "mid"]
    assert_array_equal(joined.values.ravel(), [0, NAN, 3, 2])


def test_intervals_are_stored_without_pickle():
    data = read_dataset(pd.cut([5, 1], [0, 2, 9]))
    np.save(io.BytesIO(), data.schema.symbols[0], allow_pickle=False)
    assert read_dataset(pd.cut([7], [0, 2, 9]), schema=data.schema).values.tolist() == [[1]]


def test_unseen_symbols():
    schema = read_dataset(["a", "b"]).schema
    with pytest.raises(ValueError, match="'c' at row 1, column 0"):
        read_dataset(["b", "c"], schema=schema)
    for policy, code in [("missing", NAN), ("last", 2)]:
        data = read_dataset(["b", "c"], schema=schema, unknown_symbols=policy)
        assert_array_equal(data.values.ravel(), [1, code])
    with pytest.raises(ValueError, match="unknown_symbols"):
        read_dataset(["b"], unknown_symbols="drop")
    with pytest.raises(ValueError, match=r"not fitted on labels.*'b' at row 0"):
        read_dataset(["b"], schema=read_dataset([0]).schema)


def test_numbers_against_labels():
    words = read_dataset(["a", "b"]).schema
    assert read_dataset([1.0, 0], schema=words).values.ravel().tolist() == [1, 0]
    for bad in [2, -1, 0.5]:
        with pytest.raises(ValueError, match=f"{bad} at row 1"):
            read_dataset([0, bad], schema=words)
    numbers = read_dataset(pd.Categorical([1, 2, 5])).schema
    assert_array_equal(read_dataset([5, None, 1], schema=numbers).values.ravel(), [2, NAN, 0])
    with pytest.raises(ValueError, match="0 at row 0"):
        read_dataset([0], schema=numbers)
    with pytest.raises(ValueError, match="strings, as it did in fit"):
        read_dataset([1], schema=read_dataset(["1", "2"]).schema)
    plain = read_dataset([0]).schema
    assert read_dataset(pd.Categorical([7, 3]), schema=plain).values.ravel().tolist() == [7, 3]


@pytest.mark.parametrize("bad", [-1, 0.5, 4, 10**12])
def test_require_counts_names_the_first_offender(bad):
    X = np.zeros((100_000, 3), type(bad))
    X[[70_000, 90_000], 2] = bad
    if isinstance(bad, float):
        X[5] = NAN
    data = read_dataset(X)
    data.select_columns([0, 1]).require_counts(4)
    with pytest.raises(ValueError, match=f"0 to 3, but has {bad} at row 70000, column 2"):
        data.select_columns([2]).require_counts(4)


@pytest.mark.parametrize(
    ("positions", "is_view"),
    [([1], True), ([0, 2], True), ([2, 1, 0], True), ([0, 1, 3], False), ([1, 1], False)],
)
def test_select_columns(positions, is_view):
    data = read_dataset(pd.DataFrame({"a": [5], "b": ["x"], "c": [7], "d": [8]}))
    part = data.select_columns(positions)
    assert_array_equal(part.values, data.values[:, positions])
    assert np.shares_memory(part.values, data.values) == is_view
    assert part.high == part.values.max()
    assert [part.schema.columns[i] for i in part.schema.symbols] == ["b"] * positions.count(1)


def test_take_ranges_and_pickle():
    data = pickle.loads(pickle.dumps(read_dataset(A).take_ranges([4, 0], [6, 3])))
    assert_array_equal(data.values, A[[4, 5, 0, 1, 2]])
    assert data.bounds.tolist() == [0, 2, 5] and not data.values.flags.writeable
    with pytest.raises(ValueError, match="row ranges"):
        data.take_ranges([0], [6])


def test_frame_libraries_are_not_imported():
    # A bare parent package, so that what the estimators import does not count.
    code = (
        "import sys, importlib.util as util;"
        "sys.modules['fasthmm'] = util.module_from_spec(util.find_spec('fasthmm'));"
        "from fasthmm._data import read_dataset; read_dataset(['a', None]);"
        "assert not {'pandas', 'polars', 'sklearn'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("lengths", [[2, 2], [1, 3]])
@pytest.mark.parametrize("holder", [deque, UserList, lambda items: dict(enumerate(items)).values()])
def test_other_holders_of_sequences_mean_what_a_list_does(holder, lengths):
    parts = np.split(np.arange(4), lengths[:1])
    assert read_dataset(holder(parts), one_column=True).lengths.tolist() == lengths
    with pytest.raises(ValueError, match="rows or sequences"):
        read_dataset(holder(parts))


def test_polars_structs_go_by_field_name():
    schema = read_dataset(pl.DataFrame({"a": [1.0], "b": [2.0]})).schema
    structs = pl.DataFrame({"b": [2.0], "a": [1.0]}).to_struct()
    assert read_dataset(structs, schema=schema).values.tolist() == [[1, 2]]
    assert read_dataset([structs, structs], schema=schema).values.tolist() == [[1, 2]] * 2


def test_a_grouped_frame_is_refused_with_the_spelling_that_works():
    with pytest.raises(ValueError, match="group for _, group in X"):
        read_dataset(pd.DataFrame({"a": [1.0, 2.0]}).groupby([0, 1]))


@pytest.mark.parametrize("reader", [pd.read_csv, pl.read_csv])
def test_the_cell_that_spoils_a_column_of_numbers_is_named(reader):
    text = "load\n" + "".join(f"{row}.5\n" for row in range(20)) + "about 7\n8\n"
    with pytest.raises(ValueError, match="has 'about 7' at row 20, column 'load'"):
        hmm.GaussianHMM(2).fit(reader(io.StringIO(text)))


def test_symbols_may_mix_digits_and_words_even_under_a_hook():
    class Hooked(hmm.CategoricalHMM):
        def _compute_log_likelihood(self, X):
            return super()._compute_log_likelihood(X)

    assert Hooked(1).fit(["1", "x"]).score(["x", "1"]) == pytest.approx(np.log(0.25))
