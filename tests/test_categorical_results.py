"""Known results on real symbols."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from fasthmm import CategoricalHMM

DATA = Path(__file__).parents[2] / "shared" / "data"
pytestmark = [
    pytest.mark.skipif(not DATA.is_dir(), reason="the real data sets are not in the repository"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]


@pytest.mark.parametrize("n_steps", range(11))
def test_eisners_ice_cream(n_steps):
    diary = pd.read_csv(DATA / "icecream.csv")
    published = pd.read_csv(DATA / "icecream_ref_em.csv").iloc[n_steps]
    X = [*(diary.cones - 1), 3]  # The third state stops, with a symbol of its own.
    model = CategoricalHMM(3, n_iter=n_steps, tol=0, init_params="")
    model.startprob_ = [0.5, 0.5, 0]
    model.transmat_ = [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0, 0, 1]]
    model.emissionprob_ = [[0.7, 0.2, 0.1, 0], [0.1, 0.2, 0.7, 0], [0, 0, 0, 1]]
    model.fit(X)
    table = np.column_stack([model.startprob_, model.emissionprob_[:, :3], model.transmat_])
    assert_allclose([np.exp(model.score(X)), *table[:2].ravel()], published.iloc[1:], rtol=1e-9)
    if (column := f"p_hot_iter{n_steps}") in diary:
        assert_allclose(model.predict_proba(X)[:-1, 1], diary[column], rtol=1e-9)


def test_phage_lambda():
    genome = list((DATA / "lambda_phage.txt").read_text().strip())
    model = CategoricalHMM(2, random_state=0).fit(genome)
    assert model.score(genome) == pytest.approx(-66678.0713, abs=1e-3)
    starts = np.flatnonzero(np.diff(model.predict(genome))) + 1
    assert list(starts) == [176, 22499, 31224, 33186, 38365, 46493]


def test_brown_letters_split_into_vowels_and_consonants():
    letters = list((DATA / "brown_letters.txt").read_text().rstrip("\n"))
    model = CategoricalHMM(2, random_state=0).fit(letters)
    assert model.score(letters) > -137305.28
    owner = model.emissionprob_.argmax(axis=0)
    assert set(model.symbols_[owner == owner[0]]) == set(" aeiou")


def read_tagged(name):
    sentences = [
        text.split("\n") for text in (DATA / name).read_text("utf-8").strip().split("\n\n")
    ]
    words, tags = zip(*(line.split("\t") for lines in sentences for line in lines), strict=True)
    return [word.lower() for word in words], np.array(tags), list(map(len, sentences))


def test_tagging():
    words, tags, lengths = read_tagged("ud_ewt_dev.tsv")
    names, states = np.unique(tags, return_inverse=True)
    model = CategoricalHMM(len(names), 1.1, 1.1, emissionprob_prior=1.1, min_count=2)
    model.fit(words, lengths, states=states)
    words, tags, lengths = read_tagged("ud_ewt_test.tsv")
    assert ((names[model.predict(words, lengths)] == tags).sum(), len(tags)) == (21282, 25094)
