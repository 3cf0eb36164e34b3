"""Lengths, known states and weights."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fasthmm._data import read_labels, read_lengths, read_weights
from fasthmm._data.arguments import StateNames

BOUNDS = np.array([0, 2, 4])


@pytest.mark.parametrize(
    "make", [list, tuple, iter, np.uint8, np.uint64, np.float32, pd.Series, pd.array, pl.Series]
)
def test_lengths(make):
    bounds = read_lengths(make([200, 100]), 300)
    assert bounds.tolist() == [0, 200, 300] and bounds.dtype == np.int64


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([5, 0], "0 at position 1"),
        ([3, -1, 3], "-1 at position 1"),
        ([2.5, 2.5], "2.5 at position 0"),
        ([5, None], "None at position 1"),
        ([2**63 - 1, 2**63 - 1, 7], f"{2**63 - 1} at position 0"),
        ([1, 10**30], f"{10**30} at position 1"),
        ([2, 2], "sum to 4, but the data has 5"),
        ([[2, 3]], r"\[2, 3\] at position 0"),
        (np.array([[2, 3]]), r"shape \(1, 2\)"),
        (5, "1-D array, but is 5"),
        ([], "empty"),
        (["5"], "'5' at position 0"),
        ([True] * 5, "Booleans"),
    ],
)
def test_bad_lengths(lengths, message):
    with pytest.raises(ValueError, match=f"lengths.*{message}"):
        read_lengths(lengths, 5)


@pytest.mark.parametrize(
    "states",
    [
        *([0, unknown, 2, 1] for unknown in [-1, None, np.nan, pd.NA]),
        [[0, None], [2, 1]],
        [[0], [-1], [2], [1]],
        [np.array([0, -1]), pd.Series([2, 1])],
        [np.array([0, -1]), np.uint8([[2], [1]])],
        np.array([[0, -1], [2, 1]]),
        np.array([[0], [-1], [2], [1]]),
        np.ma.array([0, 9, 2, 1], mask=[0, 1, 0, 0]),
        pd.Categorical([0, None, 2, 1], [2, 1, 0]),
        pl.Series([0, None, 2, 1]),
    ],
)
def test_states(states):
    labels = read_labels(states, BOUNDS, StateNames(3))
    assert labels.tolist() == [0, -1, 2, 1] and labels.dtype.kind == "i"


def test_many_states():
    assert read_labels(np.uint8([0, 127, 128, 255]), BOUNDS, StateNames(256)).tolist() == [
        0,
        127,
        128,
        255,
    ]


@pytest.mark.parametrize(
    ("states", "message"),
    [
        *(([0, 0, bad, 0], f"{bad!r} at position 2") for bad in [3, -2, 0.5, np.inf]),
        (["a"] * 4, "'a', but the model has no state_names_"),
        ([0, 1], "2 entries"),
        ([[0], [1, 1, 1]], "1 entries for sequence 0"),
        ([[0, 1, 1, 1]], "1 parts"),
    ],
)
def test_bad_states(states, message):
    with pytest.raises(ValueError, match=f"states.*{message}"):
        read_labels(states, BOUNDS, StateNames(3))


def test_weights():
    weights = read_weights(pd.Series([0, 2]), 2)
    assert weights.tolist() == [0, 2] and weights.dtype == np.float64


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        *(([1, bad], f"{bad}.* at position 1") for bad in [-1, np.nan, np.inf]),
        ([0, 0], "zero for every"),
        ([1], "each of the 2 sequences"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=f"sample_weight.*{message}"):
        read_weights(weights, 2)
