"""`groups` says what `lengths` says, for rows in any order."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import fasthmm
from tests.workflows import KINDS, LENGTHS, fitted, rows_of, unfitted

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning",
    "ignore::fasthmm.SpareStateWarning",
    "ignore::fasthmm.UncertaintyWarning",
)

# The sequences interleaved, with IDs that are not in order.
MIXED = np.concatenate([np.arange(n) for n in LENGTHS]).argsort(kind="stable")
IDS = np.repeat(["z", "a", "m"], LENGTHS)[MIXED]


@pytest.mark.parametrize("kind", KINDS)
def test_every_method(kind):
    model, X, covariates = fitted(kind)
    mixed = X.iloc[MIXED].assign(ID=IDS)
    given = {"groups": "ID", "covariates": rows_of(covariates, MIXED)}

    def both(name, **options):
        method = getattr(model, name)
        return method(mixed, **given, **options), method(
            X, LENGTHS, covariates=covariates, **options
        )

    assert unfitted(kind)[0].fit(mixed, **given).score(mixed, **given) == both("score")[1]
    for name in ("score", "score_sequences", "aic", "bic"):
        assert_array_equal(*both(name))
    for name in ("predict", "predict_proba", "filter", "pseudo_residuals")[
        : 4 - (kind == "symbols")
    ]:
        found, expected = both(name)
        assert_array_equal(found, expected[MIXED])
    for name, field in (("decode", 1), ("score_samples", 1), ("one_step_forecasts", 0)):
        found, expected = both(name)
        assert_array_equal(found[field], expected[field][MIXED])
    found, expected = both("sample_posterior", n_paths=2, random_state=0)
    assert_array_equal(found, expected[:, MIXED])
    found, expected = both("decode_nbest", n=2)
    assert_array_equal(found[1], expected[1][:, MIXED])


@pytest.mark.parametrize(
    "form",
    [
        lambda frame: frame.astype({"ID": "category"}),
        lambda frame: frame.to_records(index=False),
        lambda frame: frame.to_dict("records"),
        lambda frame: list(frame.itertuples()),
        lambda frame: pl.DataFrame(frame.to_dict("list")),
        lambda frame: pl.DataFrame(frame.to_dict("list")).lazy(),
        lambda frame: pa.table(frame.to_dict("list")),
    ],
)
def test_tables(form):
    model, X, _ = fitted("independent")
    found = model.filter(form(X.iloc[MIXED].assign(ID=IDS)), groups="ID")
    assert_array_equal(found, model.filter(X, LENGTHS)[MIXED])


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pl.Series, pd.Categorical])
def test_columns_and_out(form):
    model, X, _ = fitted("symbols")
    out = np.empty(100, np.int8)
    words = form(X["word"].iloc[MIXED].tolist())
    assert model.predict(words, groups=form(IDS.tolist()), out=out) is out
    assert_array_equal(out, model.predict(X, LENGTHS)[MIXED])


def test_the_column_may_be_among_the_covariates():
    model, X, covariates = fitted("logit")
    others = covariates.iloc[MIXED].assign(ID=IDS)
    found = model.score(X.iloc[MIXED], groups="ID", covariates=others)
    assert found == model.score(X, LENGTHS, covariates=covariates)


def test_states_weights_and_tools():
    model, X, _ = fitted("plain")
    states, mixed = model.predict(X, LENGTHS), X.iloc[MIXED]
    expected = unfitted("plain")[0].fit(X, LENGTHS, states=states, sample_weight=[1, 2, 3])
    for weights in ([1, 2, 3], pd.Series({"a": 2, "m": 3, "z": 1})):
        found = unfitted("plain")[0]
        found.fit(mixed, groups=IDS, states=states[MIXED], sample_weight=weights)
        assert_array_equal(found.emission_.means, expected.emission_.means)
    errors = model.uncertainty(mixed, groups=IDS), model.uncertainty(X, LENGTHS)
    assert_array_equal(*(each.standard_errors["means"] for each in errors))
    choice = fasthmm.select_n_components(model, mixed, groups=IDS, candidates=[3])
    assert choice.table["bic"][0] == model.bic(X, LENGTHS)


def test_names_of_states_keep_their_order():
    model, X, _ = unfitted("plain")
    names = pd.Categorical.from_codes(np.arange(100) // 7 % 3, ["low", "middle", "high"])
    model.fit(X.iloc[MIXED], groups=IDS, states=pd.Series(names).iloc[MIXED])
    assert model.state_names_.tolist() == ["low", "middle", "high"]
    assert_array_equal(model.log_emission(X.iloc[MIXED], groups=IDS), model.log_emission(X)[MIXED])


def test_held_out_selection_under_constraints():
    model, X, _ = unfitted("constrained")
    choice = fasthmm.select_n_components(
        model, X.iloc[MIXED], groups=IDS, candidates=[3], criterion="heldout"
    )
    assert np.isfinite(choice.table["heldout"]).all()


def test_a_pipeline_routes_them():
    model, X, _ = fitted("plain")
    with sklearn.config_context(enable_metadata_routing=True):
        step = unfitted("plain")[0].set_fit_request(groups=True).set_predict_request(groups=True)
        pipeline = make_pipeline(FunctionTransformer(), step).fit(X.iloc[MIXED], groups=IDS)
        found = pipeline.predict(X.iloc[MIXED], groups=IDS)
    assert_array_equal(found, model.predict(X, LENGTHS)[MIXED])


@pytest.mark.parametrize("groups", [None, IDS])
def test_warnings_name_the_caller(groups):
    model, X, _ = unfitted("plain")
    with pytest.warns(ConvergenceWarning) as caught:
        model.set_params(n_iter=1).fit(X, groups=groups)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ([1, 2], {"groups": [1, np.nan]}, "lacks an ID at row 1"),
        ([1, 2], {"groups": ["a", None]}, "lacks an ID at row 1"),
        ([1, 2], {"groups": pd.Categorical([None, "a"])}, "lacks an ID at row 0"),
        ([1, 2], {"groups": pd.Series(["a", pd.NA], dtype="string")}, "lacks an ID at row 1"),
        ([1, 2], {"groups": ["a", ""]}, "lacks an ID at row 1"),
        ([1, 2], {"groups": np.array(["a", " "])}, "lacks an ID at row 1"),
        ([1, 2], {"groups": pd.Categorical(["a", ""])}, "lacks an ID at row 1"),
        ([1, 2], {"groups": [1]}, "X has 2 entries"),
        ([1, 2], {"groups": 3}, "one ID for each row"),
        ([1, 2], {"groups": "ID"}, "neither X nor covariates"),
        ([1, 2], {"groups": [1, 1], "lengths": [2]}, "not both"),
        (np.ones((2, 3, 1)), {"groups": [1, 2]}, "already split"),
    ],
)
def test_refusals(X, options, message):
    with pytest.raises(ValueError, match=message):
        fitted("plain")[0].score(X, **options)
