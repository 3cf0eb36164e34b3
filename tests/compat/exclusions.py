"""hmmlearn's tests that fasthmm must fail, and why. `*` is the only wildcard."""

PRIVATE = "private internals: "
DRAWS = "hmmlearn's random draws: "
START = "hmmlearn's starting point: "
FAULT = "a fault of hmmlearn: "

_ARRIVED = START + "it wants a gain from later steps, but the first one reaches the optimum"
_OPTIMA = START + "two fits must meet in one of several local optima, by sharing a k-means start"

EXCLUSIONS = {
    "test_base.py::*::test_do_*_pass": PRIVATE + "the C extension",
    "test_base.py::*::test_report_first_iteration": PRIVATE + "the monitor's format string",
    "test_kl_divergence.py::*": PRIVATE + "the module _kl_divergence",
    "*::test__check_and_set_*": PRIVATE + "input is checked when it is read, not in this method",
    "*::test_fit_mcgrory_titterington1d[*]": DRAWS + "a mean of one sample, to six digits",
    "*GMMHMMWithSphericalCovars::test_score_samples_and_decode[*]": (
        DRAWS + "the states overlap, so 1 of these 1,000 draws is likelier under another state"
    ),
    "test_gaussian_hmm.py::*::test_fit_with_priors[*]": _ARRIVED,
    "test_variational_gaussian.py::*::test_random_fit[*]": _ARRIVED,
    "*::test_gmmhmm_multi_sequence_fit_invariant_to_sequence_ordering[*-tied]": _OPTIMA,
    "*::test_gmmhmm_multi_sequence_fit_invariant_to_sequence_ordering[*-full]": _OPTIMA,
    "*::test_converged_by_iterations": FAULT + "running out of iterations counts as convergence",
    "*::test_underflow_from_scaling[scaling]": FAULT + "it wants an error for a valid outlier",
    "test_variational_categorical.py::*::test_init_incorrect_priors[*]": (
        FAULT + "it wants an error when the data lacks the last symbol of a preset alphabet"
    ),
}
