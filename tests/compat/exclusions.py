"""hmmlearn's tests that fasthmm need not pass, and why. `*` is the only wildcard."""

PRIVATE = "private internals: "
DRAWS = "hmmlearn's random draws: "
FAULT = "a fault of hmmlearn: "

# These fail on every machine, so one that passes is an error.
CERTAIN = {
    "test_base.py::*::test_do_*_pass": PRIVATE + "the C extension",
    "test_base.py::*::test_report_first_iteration": PRIVATE + "the monitor's format string",
    "test_kl_divergence.py::*": PRIVATE + "the module _kl_divergence",
    "*::test__check_and_set_*": PRIVATE + "input is checked when it is read, not in this method",
    "*::test_converged_by_iterations": FAULT + "running out of iterations counts as convergence",
    "*::test_underflow_from_scaling[scaling]": FAULT + "it wants an error for a valid outlier",
    "test_variational_categorical.py::*::test_init_incorrect_priors[*]": (
        FAULT + "it wants an error when the data lacks the last symbol of a preset alphabet"
    ),
}

_CRUDE = PRIVATE + "later steps gain only after a start as crude as that of hmmlearn's _init"
_OPTIMA = DRAWS + "two fits meet in one of several optima only by drawing the same k-means start"

# These turn on a draw or a start, which another CPU's rounding may tip. They may pass or fail.
BY_CHANCE = {
    "*::test_fit_mcgrory_titterington1d[*]": DRAWS + "a mean of one sample, to six digits",
    "*GMMHMMWithSphericalCovars::test_score_samples_and_decode[*]": (
        DRAWS + "the states overlap, so 1 of these 1,000 draws is likelier under another state"
    ),
    "test_gaussian_hmm.py::*::test_fit_with_priors[*]": _CRUDE,
    "test_variational_gaussian.py::*::test_random_fit[*]": _CRUDE,
    "*::test_gmmhmm_multi_sequence_fit_invariant_to_sequence_ordering[*]": _OPTIMA,
    "test_gmm_hmm_new.py::*::test_chunked[*]": _OPTIMA,
}
