"""Symbols: their alphabet, their kernels, and parity with hmmlearn."""

import hmmlearn.hmm
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fasthmm import HMM, CategoricalHMM
from fasthmm._engine import Window
from fasthmm._engine.workspace import Workspace
from fasthmm._simd.vectors import LANES
from fasthmm.emissions import Categorical, Gaussian, Independent
from fasthmm.emissions._symbols import SymbolLikelihoods, SymbolTables
from tests.oracles import enumerate_paths, log

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

START, MOVES = np.array([0.6, 0.4]), np.array([[0.7, 0.3], [0.2, 0.8]])
TABLE = np.array([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]])


def preset(table=TABLE, kind=CategoricalHMM, **settings):
    model = kind(2, init_params="", **settings)
    model.startprob_, model.transmat_ = START.copy(), MOVES.copy()
    model.emissionprob_ = np.array(table)
    return model


def enumerated(model, columns):
    """The log-likelihood of symbols given by their column, with None for a missing one."""
    rows = [[1, 1] if at is None else model.emissionprob_[:, at] for at in columns]
    return enumerate_paths(model.startprob_, model.transmat_, log(rows)).log_likelihood


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
@pytest.mark.parametrize(("n_symbols", "n_own"), [(3, 5), (3, 600), (200, 40)])
def test_frames_match_their_naive_twin(dtype, n_symbols, n_own):
    rng = np.random.default_rng(0)
    table = rng.dirichlet(np.ones(n_symbols), 3)
    table[0, 1] = 0
    n_rows = n_own * LANES - 2
    codes = rng.integers(n_symbols + (dtype == np.float32), size=n_rows)
    symbols = np.where(codes == n_symbols, np.nan, codes).astype(dtype)[:, None]
    symbols.flags.writeable = False
    cuts = np.minimum(np.arange(LANES + 1) * n_own, n_rows)
    window = Window(np.array([0, n_rows]), cuts, n_own, 4, 3, Workspace(), lambda: None)
    frames, out = SymbolLikelihoods(SymbolTables(table), symbols), window.buffer(3)
    shown = codes[window.rows()]
    expected = np.column_stack([table, np.ones(3)])[:, shown].transpose(1, 0, 2)

    assert frames.probability(window, None, out)
    assert_array_equal(out, expected)
    frames.log_density(window, None, out)
    assert_allclose(out, log(expected), rtol=1e-14)

    weights, sums = window.buffer(3), frames.new_statistics()
    weights[:] = rng.random(weights.shape)
    frames.accumulate(window, None, weights, sums)
    counts = np.zeros((n_symbols + 1, 3))
    for step in range(window.begin, window.end):
        for lane in range(LANES):
            counts[shown[step, lane]] += weights[step, :, lane]
    assert_allclose(sums["symbols"], counts, rtol=1e-12)


@pytest.mark.parametrize(
    "priors",
    [
        {},
        {"startprob_prior": 2.0, "transmat_prior": 1.5, "emissionprob_prior": 3.0},
        {"transmat_prior": 1 + 9 * np.eye(2), "emissionprob_prior": np.array([1.0, 2, 5])},
        {"emissionprob_prior": 1 + np.arange(6.0).reshape(2, 3), "params": "te"},
    ],
)
def test_ten_steps_match_hmmlearn(priors):
    X, lengths = preset().sample(700, random_state=1)[0], [300, 1, 399]
    ours, theirs = (
        preset(TABLE[:, [1, 0, 2]], kind, n_iter=10, tol=-np.inf, **priors).fit(X, lengths)
        for kind in (CategoricalHMM, hmmlearn.hmm.CategoricalHMM)
    )
    for name in ("startprob_", "transmat_", "emissionprob_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-9)
    assert_allclose(ours.monitor_.history, theirs.monitor_.history, rtol=1e-12)
    assert_array_equal(ours.predict(X, lengths), theirs.predict(X, lengths))


@pytest.mark.parametrize(
    "spell",
    [
        lambda text: list(text),
        lambda text: [None if c is None else (ord(c) - 96) * 10**9 for c in text],
        lambda text: pd.Categorical(list(text), list("abcdz")),
    ],
    ids=["strings", "integers", "categories"],
)
def test_rare_and_new_symbols_share_the_last_column(spell):
    model = CategoricalHMM(2, min_count=2, emissionprob_prior=2)
    model.fit(spell([*"aabcbdb", None]), states=[0, 0, 0, 0, 1, 1, 1, 1])
    assert list(model.symbols_) == list(spell("ab"))
    assert_allclose(model.emissionprob_, [np.array([3, 2, 2]) / 7, np.array([1, 3, 2]) / 6])
    score = model.score(spell([*"bzc", None, "a"]))
    assert score == pytest.approx(enumerated(model, [1, 2, 2, None, 0]))
    assert set(model.sample(200, random_state=0)[0].ravel()) == {*spell("ab"), None}


def test_the_pooled_column_exists_without_rare_symbols():
    model = HMM(1, Categorical(emissionprob_prior=2, min_count=1)).fit(list("abab"))
    assert_allclose(model.emission_.emissionprob, [[3 / 7, 3 / 7, 1 / 7]])
    assert model.score(["z"]) == pytest.approx(np.log(1 / 7))


def test_a_preset_table_pools_numbers_past_its_end():
    model = preset(min_count=1)
    assert model.score([0, 2, 99, 1]) == pytest.approx(enumerated(model, [0, 2, 2, 1]))
    assert list(model.symbols_) == [0, 1]


def test_new_symbols_can_be_missing():
    words = CategoricalHMM(2, unknown_symbols="missing", random_state=0).fit(list("aabbbcab"))
    assert words.score(list("azb")) == pytest.approx(enumerated(words, [0, None, 1]))
    numbers = CategoricalHMM(2, unknown_symbols="missing", random_state=0)
    numbers.fit([0, 0, 1, 1, 1, 3, 0, 1])
    expected = enumerated(numbers, [0, None, 1, None, None])
    assert numbers.score([0, 2, 1, 300, None]) == pytest.approx(expected)


@pytest.mark.parametrize("settings", [{"min_count": 1}, {"unknown_symbols": "missing"}])
@pytest.mark.parametrize("bad", [-1, 0.5, "a"])
def test_what_is_no_symbol_is_still_refused(settings, bad):
    model = CategoricalHMM(1, **settings).fit([0, 1, 1])
    with pytest.raises(ValueError, match=f"{bad!r} at row 0"):
        model.score([bad])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_count": 0}, "min_count must be a whole number"),
        ({"min_count": 9}, "no symbol of X occurs min_count = 9"),
        ({"unknown_symbols": "skip"}, "unknown_symbols must be .* 'skip'"),
        ({"unknown_symbols": "missing", "min_count": 2}, "without min_count"),
        ({"n_features": 2}, "for 2 symbols, but there are 3"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        CategoricalHMM(2, **settings).fit(list("abcabc"))


def test_new_symbols_are_refused_by_default():
    with pytest.raises(ValueError, match="'z' at row 1"):
        CategoricalHMM(1).fit(list("ab")).score(list("az"))


def test_symbols_name_the_columns_of_a_preset():
    model = preset(n_iter=1, params="st")
    model.symbols_ = ["sun", "cloud", "rain"]
    assert model.score(["rain", "sun"]) == pytest.approx(enumerated(model, [2, 0]))
    assert list(model.fit(["rain", "sun", "sun"]).symbols_) == ["sun", "cloud", "rain"]
    model.symbols_ = None
    assert list(model.symbols_) == [0, 1, 2]
    for bad in (["a", "a", "b"], [], 3):
        with pytest.raises(ValueError, match="symbols_ must be"):
            model.symbols_ = bad


def test_a_preset_is_not_paired_with_too_few_labels():
    model = preset()
    with pytest.raises(ValueError, match=r"for 3 symbols, but there are 2 \('a', 'c'\)"):
        model.fit(list("acca"))
    assert list(model.fit(list("cabca")).symbols_) == list("abc")


def test_a_refit_keeps_the_symbols_only_with_the_table():
    model = CategoricalHMM(1, emissionprob_prior=2).fit(list("abc"))
    model.set_params(init_params="").fit(list("cc"))
    assert list(model.symbols_) == list("abc")
    assert_allclose(model.emissionprob_, [[0.2, 0.2, 0.6]])
    model.set_params(init_params="ste").fit(list("xy"))
    assert list(model.symbols_) == list("xy")
    assert list(model.fit([0, 3]).symbols_) == [0, 1, 2, 3]
    assert model.get_params()["n_features"] is None
    assert not hasattr(CategoricalHMM(2, n_features=3), "symbols_")


def test_symbols_of_any_family():
    model = HMM(2, Categorical(TABLE))
    model.startprob_, model.transmat_, model.symbols_ = START, MOVES, list("zyx")
    assert model.score(list("xz")) == pytest.approx(enumerated(preset(), [2, 0]))
    model = HMM(1, Independent({"size": Gaussian(), "word": Categorical()}))
    assert not hasattr(model, "symbols_")
    model.fit(pd.DataFrame({"size": [1.0, 2, 4], "word": list("bab")}))
    assert {name: list(labels) for name, labels in model.symbols_.items()} == {"word": ["a", "b"]}
    with pytest.raises(ValueError, match="only where the emissions are Categorical"):
        model.symbols_ = ["a"]
