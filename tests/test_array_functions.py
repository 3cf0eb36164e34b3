"""What the array functions accept and refuse. `kernels/test_recursions.py` checks their values."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fasthmm

GOOD = {
    "startprob": [0.6, 0.4],
    "transmat": [[0.7, 0.3], [0.4, 0.6]],
    "log_emission": -np.arange(8.0).reshape(4, 2) % 3,
}
FUNCTIONS = [fasthmm.forward, fasthmm.backward, fasthmm.forward_backward, fasthmm.viterbi]
BAD_STACK = np.tile(GOOD["transmat"], (4, 1, 1))
BAD_STACK[2, 1] = 1.5, -0.5


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"startprob": [0.6, 0.6]}, "startprob must sum to 1, but sums to 1.2"),
        ({"startprob": [1.5, -0.5]}, r"startprob\[1\] is -0.5"),
        ({"startprob": [np.nan, 1]}, r"startprob\[0\] is nan"),
        ({"startprob": []}, "startprob must not be empty"),
        ({"startprob": [[0.6, 0.4]]}, r"startprob must have shape \(K,\)"),
        ({"startprob": ["a", "b"]}, "startprob must be an array of real numbers"),
        ({"transmat": [[1, 0], [0.5, 0.4]]}, r"transmat\[1\] must sum to 1"),
        ({"transmat": np.eye(3)}, r"transmat must have shape .* but has \(3, 3\)"),
        ({"transmat": sparse.csr_array([[1, 0], [2, -1]])}, r"transmat\[1, 1\] is -1"),
        ({"transmat": sparse.csr_array([[1, 0], [0, 0]])}, r"transmat\[1\] must sum to 1"),
        ({"transmat": BAD_STACK[:3]}, r"\(T, K, K\)"),
        ({"transmat": BAD_STACK}, r"transmat\[2\]\[1, 1\] is -0.5"),
        ({"log_emission": np.zeros((4, 3))}, r"shape \(T, 2\)"),
        ({"log_emission": np.zeros((0, 2))}, r"shape \(T, 2\)"),
        ({"log_emission": [[0, 0], [0, np.nan]]}, r"log_emission\[1, 1\] is nan"),
        ({"log_emission": [[np.inf, 0]]}, r"log_emission\[0, 0\] is inf"),
        ({"log_emission": np.ma.masked_equal([[1.0, 0]], 1)}, "masked"),
        ({"lengths": [4, 0]}, "lengths"),
        ({"lengths": [2, 3]}, "lengths sum to 5"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_bad_input_is_refused_with_its_cause(function, change, message):
    with pytest.raises(ValueError, match=message):
        function(**GOOD | change)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        pd.DataFrame,
        lambda table: table.astype(np.float32),
        lambda table: table.astype(np.int8),
        lambda table: table.astype(">f8"),
        lambda table: table.repeat(2, axis=0)[::2],
    ],
)
def test_any_container_gives_the_same_result(convert):
    expected = fasthmm.forward_backward(**GOOD).posteriors
    changed = GOOD | {"log_emission": convert(GOOD["log_emission"])}
    assert_allclose(fasthmm.forward_backward(**changed).posteriors, expected, rtol=0)


def test_the_input_is_left_as_it_was():
    transmat, table = sparse.csr_array(GOOD["transmat"]), GOOD["log_emission"].copy()
    stack = np.tile(GOOD["transmat"], (4, 1, 1))
    fasthmm.forward_backward(GOOD["startprob"], transmat, table)
    fasthmm.forward_backward(GOOD["startprob"], stack, table)
    assert_allclose(transmat.toarray(), GOOD["transmat"], rtol=0)
    assert table.flags.writeable and stack.flags.writeable


def test_they_load_no_scikit_learn():
    code = (
        "import sys, fasthmm; fasthmm.viterbi([1], [[1]], [[0]]); print('sklearn' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
