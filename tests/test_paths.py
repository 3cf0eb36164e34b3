import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fasthmm import match_states, segments


@pytest.mark.parametrize(("n_true", "n_predicted"), [(4, 4), (3, 5), (5, 2), (1, 1)])
def test_no_relabelling_agrees_more(n_true, n_predicted):
    rng = np.random.default_rng(0)
    for _ in range(20):
        true, predicted = rng.integers(n_true, size=30), rng.integers(n_predicted, size=30)
        matched = match_states(true, predicted)
        orders = itertools.permutations(range(max(n_true, n_predicted)))
        assert (matched == true).sum() == max((np.take(o, predicted) == true).sum() for o in orders)
        assert_array_equal(matched[:, None] == matched, predicted[:, None] == predicted)


@pytest.mark.parametrize(
    ("true", "expected"),
    [
        (list("aabbb"), ["a", "a", "b", "b", "unmatched 0"]),
        (pd.Series(list("aabbb"), dtype="category"), ["a", "a", "b", "b", "unmatched 0"]),
        ([1, 1, "1", "1", "1"], [1, 1, "1", "1", "unmatched 0"]),
        (np.array([-5, -5, 127, 127, 127], np.int8), [-5, -5, 127, 127, 128]),
        (np.array([[0.0], [0], [1], [1], [1]]), [0, 0, 1, 1, 2]),
        ([10**12, 10**12, 0, 0, 0], [10**12, 10**12, 0, 0, 10**12 + 1]),
    ],
)
def test_any_labels(true, expected):
    assert match_states(true, ["z", "z", "x", "x", "y"]).tolist() == expected


@pytest.mark.parametrize(
    ("true", "predicted", "message"),
    [
        ([0, 1], [0], "true has 2 entries, but predicted has 1"),
        ([0, np.nan], [0, 1], "true has a missing value at position 1"),
        ([0, 1], ["a", None], "predicted has a missing value at position 1"),
        (pd.Series(["a", pd.NA], dtype="string"), [0, 1], "missing value at position 1"),
        (np.ma.array([0, 1], mask=[1, 0]), [0, 1], "missing value at position 0"),
        ([0, 1], np.eye(2), r"predicted must have shape \(T,\)"),
        ([[0, 1], [0]], [0, 1, 0], "one flat path"),
        ([], [], "T ≥ 1"),
        (np.arange(10**5), np.arange(10**5), "limit"),
    ],
)
def test_bad_paths(true, predicted, message):
    with pytest.raises(ValueError, match=message):
        match_states(true, predicted)


def test_segments():
    found = segments([2, 2, 0, 0, 0, 1])
    assert_array_equal([found.start, found.end, found.state], [[0, 2, 5], [2, 5, 6], [2, 0, 1]])
    assert_array_equal(segments([0, 0, 0, 1], [1, 3]), [[0, 1, 3], [1, 3, 4], [0, 0, 1]])
    assert segments(["up", "up", "down"]).state.tolist() == ["up", "down"]
    with pytest.raises(ValueError, match="lengths sum to 2"):
        segments([0, 0, 0], [1, 1])
