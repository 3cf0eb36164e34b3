"""The columns of frames that are given as parameters go by name."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fasthmm
from fasthmm import GMMHMM, HMM, CategoricalHMM, GaussianHMM, PoissonHMM, emissions
from fasthmm.emissions import Categorical, Gaussian, Independent

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

_PATH = np.resize([0, 1], 8).repeat(15)
_RNG = np.random.default_rng(0)
COUNTS = pd.DataFrame({"a": _RNG.poisson(3 + 9 * _PATH), "b": _RNG.poisson(40 - 20 * _PATH)}) + 1
WORDS = np.array(list("xyz"))[_PATH + (_RNG.random(120) < 0.3)]
QUICK = {"random_state": 0, "n_init": 1, "n_iter": 5}


class Hooked(GaussianHMM):
    def _compute_log_likelihood(self, X):
        return super()._compute_log_likelihood(X)


def backwards(array, square=False):
    """Likelihoods with the same meaning as an array whose last axes run over "a" and "b"."""
    if array.ndim > 2:
        return [backwards(each, square) for each in array]
    frame = pd.DataFrame(array, ["a", "b"] if square else None, ["a", "b"])
    return frame.loc[["b", "a"] if square else frame.index, ["b", "a"]]


def with_chain(model):
    model.startprob_, model.transmat_ = [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]
    return model


def reloaded(model, tmp_path):
    model.save(tmp_path / "model")
    return fasthmm.load(tmp_path / "model", classes=[Hooked])


@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        (GaussianHMM, {}, "means_"),
        (Hooked, {}, "means_"),
        *((GaussianHMM, {"covariance_type": kind}, "covars_") for kind in ("diag", "full", "tied")),
        (GMMHMM, {"n_mix": 2}, "means_"),
        (GMMHMM, {"n_mix": 2}, "covars_"),
        (GMMHMM, {"n_mix": 2, "covariance_type": "full"}, "covars_"),
        (PoissonHMM, {}, "lambdas_"),
        (fasthmm.MultinomialHMM, {}, "emissionprob_"),
        (fasthmm.VariationalGaussianHMM, {}, "means_"),
    ],
)
def test_a_frame_assigned_after_a_fit(kind, settings, name, tmp_path):
    model, twin = (kind(2, **settings, **QUICK).fit(COUNTS) for _ in range(2))
    value = getattr(model, name)
    square = name == "covars_" and (kind is GaussianHMM or value.ndim == 4)
    setattr(model, name, backwards(value, square))
    assert_array_equal(getattr(reloaded(model, tmp_path), name), value)
    assert model.score(COUNTS) == model.score(COUNTS.to_numpy()) == twin.score(COUNTS)
    for each in model, twin:
        each.set_params(init_params="").fit(COUNTS)
    assert model.score(COUNTS) == twin.score(COUNTS)


@pytest.mark.parametrize(
    "name", ["Gaussian", "LogNormal", "StudentT", "Gamma", "NegativeBinomial", "Autoregressive"]
)
@pytest.mark.parametrize("is_part", [False, True])
def test_frames_in_a_family_that_was_never_fitted(name, is_part, tmp_path):
    fitted = with_chain(HMM(2, getattr(emissions, name)(), **QUICK).fit(COUNTS))
    values = fitted.emission_.values()
    frames = {key: backwards(v, v.ndim > 2) if v.ndim > 1 else v for key, v in values.items()}
    family = fitted.emission_.with_values(frames)
    model = with_chain(HMM(2, Independent({("a", "b"): family}) if is_part else family, **QUICK))
    for each in model, reloaded(model, tmp_path):
        for table in COUNTS, COUNTS[["b", "a"]]:
            assert each.score(table) == pytest.approx(fitted.score(COUNTS), rel=1e-12)
        stream = each.stream()
        stream.update(COUNTS)
        assert stream.log_likelihood == pytest.approx(fitted.score(COUNTS), rel=1e-12)
        each.set_params(n_iter=0, init_params="e").fit(COUNTS)
        assert each.score(COUNTS) == pytest.approx(fitted.score(COUNTS), rel=1e-12)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_in_different_orders(library):
    frame = pytest.importorskip(library).DataFrame
    model, plain = with_chain(GaussianHMM(2)), with_chain(GaussianHMM(2))
    model.covars_ = frame({"b": [40.0, 20], "a": [3.0, 12]})
    model.means_ = frame({"a": [4.0, 13], "b": [41.0, 21]})
    plain.means_, plain.covars_ = [[4, 41], [13, 21]], [[3, 40], [12, 20]]
    assert_array_equal(model.covars_, plain.covars_)
    assert model.score(COUNTS[["b", "a"]]) == model.score(COUNTS.to_numpy()) == plain.score(COUNTS)


def test_rows_of_a_frame():
    model = PoissonHMM(1).fit(COUNTS)
    score, model.lambdas_ = model.score(COUNTS), COUNTS.mean()[::-1]
    assert model.score(COUNTS) == pytest.approx(score)
    model = GaussianHMM(2, "full").fit(COUNTS, states=_PATH)
    score, groups = model.score(COUNTS), [rows for _, rows in COUNTS[["b", "a"]].groupby(_PATH)]
    model.means_ = [rows.mean() for rows in groups]
    model.covars_ = [rows.cov(ddof=0) for rows in groups]
    assert model.score(COUNTS) == pytest.approx(score)


def test_other_names_are_refused_unless_they_are_the_default():
    model = GaussianHMM(2, **QUICK).fit(COUNTS)
    score, means = model.score(COUNTS), model.means_
    model.means_ = pd.DataFrame(means)
    assert model.score(COUNTS) == score
    model.means_ = pd.DataFrame(means, columns=["a", "c"])
    with pytest.raises(ValueError, match=r"means_ has the columns \['a', 'c'\].* \['a', 'b'\]"):
        model.score(COUNTS)
    assert model.fit(COUNTS).score(COUNTS) == score
    family = Gaussian(backwards(means), np.ones((2, 2)))
    with pytest.raises(ValueError, match=r"X has the columns \['a', 'c'\]"):
        with_chain(HMM(2, family)).score(COUNTS.rename(columns={"b": "c"}))
    with pytest.raises(ValueError, match="its key gives only positions"):
        with_chain(HMM(2, Independent({(0, 1): family}))).score(COUNTS)


@pytest.mark.parametrize("symbols", [WORDS, WORDS.view(np.int32) - ord("x")], ids=["text", "codes"])
@pytest.mark.parametrize("min_count", [None, 1])
def test_labelled_columns_of_emissionprob(symbols, min_count, tmp_path):
    fitted = with_chain(CategoricalHMM(2, min_count=min_count, **QUICK).fit(symbols))
    score, pooled = fitted.score(symbols), ["other"] * bool(min_count)
    labels = fitted.symbols_.tolist()
    table = pd.DataFrame(fitted.emissionprob_, columns=labels + pooled)[labels[::-1] + pooled]
    fresh = with_chain(CategoricalHMM(2, min_count=min_count))
    for model in fitted, fresh:
        model.emissionprob_ = table
        for each in model, reloaded(model, tmp_path):
            assert each.score(symbols) == pytest.approx(score, rel=1e-12)
            assert set(each.sample(99, random_state=0)[0].ravel()) == set(labels)
            assert each.set_params(init_params="", n_iter=1).fit(symbols).score(symbols) > score


def test_other_labels_than_the_symbols_are_refused():
    model = CategoricalHMM(2, **QUICK).fit(WORDS)
    model.emissionprob_ = pd.DataFrame(model.emissionprob_, columns=list("wyz"))
    with pytest.raises(ValueError, match=r"emissionprob_ has the columns .*'w'.* but symbols_"):
        model.score(WORDS)


def test_labelled_symbols_in_a_part_and_in_a_variational_start():
    table = pd.DataFrame({"z": [0.1, 0.3], "x": [0.7, 0.1], "y": [0.2, 0.6]})
    rows = COUNTS.assign(word=WORDS)[["word", "a"]]

    def model(emissionprob):
        parts = {"a": emissions.Poisson([[4], [13]]), "word": Categorical(emissionprob)}
        return with_chain(HMM(2, Independent(parts), init_params="", n_iter=0))

    plain = table[list("xyz")].to_numpy()
    assert model(table).score(rows) == pytest.approx(model(plain).fit(rows).score(rows))
    fits = [fasthmm.VariationalCategoricalHMM(2, init_params="st", **QUICK) for _ in range(2)]
    fits[0].emissionprob_, fits[1].emissionprob_ = table, plain
    assert_allclose(*(fit.fit(WORDS).score(WORDS) for fit in fits))
