"""`summary` says what is true, for every family, in bounded space."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError

import fasthmm
from fasthmm import HMM, CategoricalHMM, GaussianHMM, emissions
from tests.saved_models import CLASSES, FOLDER, MODELS


def section(summary, title):
    """The words of each line under a title."""
    (found,) = [part for part in summary.split("\n\n") if part.startswith(title)]
    return [line.split() for line in found.splitlines()[1:]]


def test_dwell_times_and_shares():
    model = GaussianHMM(2, "tied")
    model.startprob_, model.transmat_ = [1, 0], [[0.9, 0.1], [0.4, 0.6]]
    model.means_, model.covars_ = [[0, 1], [2, 3.5]], [[4, 1], [1, 9]]
    summary = model.summary()
    assert repr(summary) == str(summary)
    assert summary.startswith("GaussianHMM with 2 states and 9 free parameters\nNo iterations")
    assert section(summary, "States")[1:] == [["0", "1", "10", "0.8"], ["1", "0", "2.5", "0.2"]]
    assert section(summary, "Transitions")[2] == ["1", "0.4", "0.6"]
    assert section(summary, "Gaussian: means")[2] == ["1", "2", "3.5"]
    assert section(summary, "Gaussian: covars (diagonals)")[1] == ["all", "4", "9"]
    model.transmat_ = [[0.5, 0.5], [0, 1]]
    assert section(model.summary(), "States")[2] == ["1", "0", "inf", "1"]


def test_an_unfitted_model_has_none():
    with pytest.raises(NotFittedError):
        GaussianHMM(2).summary()


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_is_shown(name):
    model = fasthmm.load(FOLDER / f"{name}.hmm", classes=CLASSES)
    summary = model.summary()
    shares = [float(row[-1]) for row in section(summary, "States")[1:]]
    if name != "covariates":
        assert shares == pytest.approx(model.get_stationary_distribution(), rel=1e-3)
    assert "Edited" not in summary
    for parameter in model._model().emission.parameters():
        own = parameter.name.split(".")[-1]
        assert f": {own}" in summary or (own == "emissionprob" and "symbols" in summary)


def test_a_variational_fit_ends_at_a_lower_bound():
    model = fasthmm.VariationalGaussianHMM(1).fit(np.arange(9.0))
    assert f"at lower bound {model.monitor_.history[-1]:.4f}." in model.summary()


def test_components_are_not_taken_for_columns():
    summary = fasthmm.load(FOLDER / "GMMHMM.hmm").summary()
    assert section(summary, "GaussianMixture: weights")[0] == ["state", "0", "1"]
    assert section(summary, "GaussianMixture: means")[0] == ["state", "0,x", "0,y", "1,x", "1,y"]


def test_covariates():
    model = HMM(2, emissions.Poisson([[1.0], [5.0]]))
    model.startprob_ = [0.5, 0.5]
    model.transition_coefs_ = [[[0, 0], [-2, 0.5]], [[-1, 3], [0, 0]]]
    summary = model.summary()
    assert section(summary, "States")[0] == ["state", "start"]
    assert section(summary, "Log-odds against staying: slope of 0")[2] == ["1", "3", "0"]


def test_names_stay_on_their_line():
    frame = pd.DataFrame({"w": ["a\nb", "a\nb", "a\nb", " ", " ", "c"], "\x1b[2J": np.arange(6.0)})
    words = CategoricalHMM(1, min_count=2).fit(frame[["w"]]).summary()
    assert words.endswith(r"0  'a\nb': 0.5   ' ': 0.333   (pooled): 0.167")
    parts = {"\x1b[2J": emissions.Gaussian(), "w": emissions.Categorical()}
    both = HMM(1, emissions.Independent(parts)).fit(frame).summary()
    assert section(both, r"Gaussian of '\x1b[2J': means") == [["state", r"'\x1b[2J'"], ["0", "2.5"]]
    assert both.endswith("c: 0.167")


def test_thousands_of_states_and_symbols_stay_short():
    size = 3000
    model = CategoricalHMM(size)
    model.startprob_ = np.full(size, 1 / size)
    model.transmat_ = sparse.diags_array(
        [0.75, 0.25, 0.25], offsets=[0, 1, 1 - size], shape=(size, size)
    )
    model.emissionprob_ = np.full((size, 2000), 1 / 2000)
    summary = model.summary()
    assert len(summary.splitlines()) < 80
    assert max(map(len, summary.splitlines())) < 100
    assert section(summary, "States")[1] == ["0", "0.0003333", "4", "0.0003333"]
    assert section(summary, "Likeliest next")[2] == ["1", "1:", "0.75", "2:", "0.25"]
    assert summary.endswith("... and 2,980 more states")


def test_rows_and_criteria_need_no_data(tmp_path):
    X = np.random.default_rng(0).normal(size=1200) + np.tile(np.repeat([0, 4], 20), 30)
    X[5:300] = np.nan
    model = GaussianHMM(2, random_state=0, n_init=1).fit(X)
    line = f"Its data had 1,200 rows. AIC is {model.aic(X):.2f} and BIC is {model.bic(X):.2f}."
    model.save(tmp_path / "model")
    assert line in model.summary() and line in fasthmm.load(tmp_path / "model").summary()
    assert "Its data" not in fasthmm.load(FOLDER / "GaussianHMM.hmm").summary()
    model.means_ = model.means_ + 1
    assert "AIC" not in model.summary()
    known = {"states": np.arange(1200) // 20 % 2}, {"transcripts": [[0, 1] * 30]}
    for arguments in {"sample_weight": [2]}, *known:
        assert "1,200 rows. For AIC and BIC, call" in model.fit(X, **arguments).summary()


def test_an_autoregressions_coefficients_are_named():
    noise = np.random.default_rng(0).normal(size=(301, 2))
    frame = pd.DataFrame({"a": noise[1:, 0], "b": 3 * noise[:-1, 0] + 0.01 * noise[1:, 1]})
    summary = HMM(1, emissions.Autoregressive(2)).fit(frame).summary()
    headings, row = section(summary, "Autoregressive: coefficients for b")
    assert " ".join(headings) == "state a lag 1 b lag 1 a lag 2 b lag 2"
    assert float(row[1]) == pytest.approx(3, abs=0.01)
