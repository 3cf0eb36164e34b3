"""Families that are written value by value: those that are exported, and the guide's example."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fasthmm import HMM
from tests import test_coherence as coherence
from tests.families import CASES, RATES, UNIVARIATE, Case, by_column
from tests.test_gradients import assert_fishers_identity, task

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

_GUIDE = (Path(__file__).parents[1] / "docs" / "adding-a-family.md").read_text("utf-8")
exec(re.search(r"```python\n(.*?)```", _GUIDE, re.DOTALL)[1], _example := {"__name__": __name__})
WALD = Case(
    _example["Wald"](RATES, 8 * RATES),
    by_column(lambda f, x: stats.invgauss.logpdf(x, f.means / f.shapes, scale=f.shapes)),
)


@pytest.mark.parametrize("name", ["guide", *UNIVARIATE])
def test_the_density_is_the_slope_of_the_cdf(name):
    case = CASES.get(name, WALD)
    X, family = case.draw(50)[0], case.family
    step = 1e-6 * abs(X)
    slopes = (family.cdf(X + step) - family.cdf(X - step)) / (2 * step[:, None])
    assert_allclose(np.exp(family.log_density(X[:, None])), slopes, 1e-5, 1e-8)


@pytest.mark.parametrize("gaps", [False, True])
def test_the_example_against_scipy(gaps):
    coherence.test_inference_equals_path_enumeration(WALD, gaps)
    coherence.test_the_fit_to_known_states_is_a_maximum(WALD, gaps)
    coherence.test_em_never_falls(WALD, gaps)
    assert_fishers_identity(*task(WALD.family, gaps))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_example_in_a_search():
    coherence.test_a_default_fit_recovers_the_model_of_a_sample(WALD)
    coherence.test_a_state_without_weight_keeps_its_values(WALD)
    coherence.test_threads_change_no_bit(WALD)
    for spoil in coherence.AWKWARD:
        coherence.test_awkward_data_gives_a_valid_model(WALD, spoil)


def test_a_value_outside_the_support_is_named():
    with pytest.raises(ValueError, match=r"positive numbers, but has -2\.0 at row 1"):
        HMM(2, WALD.blank()).fit([1.0, -2.0, 3.0])
