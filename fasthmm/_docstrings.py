"""Parameters that many public classes and methods share, described once.

To use one, list it by bare name in the Parameters section, and decorate the class or function::

    @shared_parameters
    def decode_nbest(self, X, lengths=None, *, n, covariates=None):
        '''Find the n likeliest state paths.

        Parameters
        ----------
        X, lengths, covariates
        n : int
            How many paths to find.
        '''

An editor shows that text as it stands. At run time, and so in `help`, each bare name has its type
and description from `GLOSSARY`. A name that means something else in one place is written out
there in the usual way. A long list of names may take several lines. Defaults are left to the
signature, since they differ between classes.

The reference is built from the docstrings: run `python docs/build_reference.py` after an edit.
"""

from __future__ import annotations

from typing import TypeVar

Documented = TypeVar("Documented")

# Each entry is a type and a description. Both are as they appear in a NumPy-style docstring.
GLOSSARY: dict[str, tuple[str, str]] = {
    # Data
    "X": (
        "array-like of shape (T, D), data frame, or list of sequences",
        "The observations, one row for each time step. NaN marks a missing value.",
    ),
    "lengths": (
        "array-like of int, optional",
        "The number of rows in each of the sequences that are stacked in the data.\n"
        "By default the rows are one sequence.",
    ),
    "groups": (
        "str or array-like of shape (T,), optional",
        "In place of `lengths`: each row's ID, or the name of the column of `X` or `covariates`\n"
        "that holds it. Each ID is a sequence, in the order of their first rows.",
    ),
    "covariates": (
        "array-like of shape (T, C), optional",
        "What the transitions or emissions depend on, for an `HMM` that has covariates.",
    ),
    "states": (
        "array-like of shape (T,) or (T, K), optional",
        "The states that are known, as numbers with -1 for unknown or as names with None,\n"
        "or a Boolean mask of the allowed states. Only paths that agree with it count.",
    ),
    "transcripts": (
        "list of array-like, optional",
        "For each sequence, the states that it visits, in order and each for one row or more,\n"
        "as numbers or names. Only paths that follow it count.",
    ),
    "sample_weight": (
        "array-like of shape (n_sequences,), optional",
        "How much each sequence counts. By default each counts once.",
    ),
    "out": (
        "ndarray, optional",
        "An array to write the result into, such as a memory map.",
    ),
    # Settings of every estimator
    "n_components": ("int", "The number of hidden states, K."),
    "startprob_prior": (
        "float or array-like of shape (K,)",
        "The Dirichlet prior on the start probabilities; 1 is flat.\n"
        "In a variational estimator, None means 1 / K.",
    ),
    "transmat_prior": (
        "float or array-like of shape (K, K)",
        "The Dirichlet prior on each row of the transition matrix; 1 is flat.\n"
        "In a variational estimator, None means 1 / K.",
    ),
    "algorithm": (
        '{"viterbi", "map"}',
        "How `decode` and `predict` find a path: the likeliest path as a whole, or the\n"
        "likeliest state of each row.",
    ),
    "random_state": (
        "int, RandomState or Generator, optional",
        "The seed or source of random numbers.",
    ),
    "n_iter": ("int", "The most iterations that EM may take."),
    "tol": ("float", "EM stops when an iteration changes the log-likelihood by less than this."),
    "verbose": ("bool", "Whether `fit` shows a progress bar."),
    "params": (
        "str",
        "The letters of the parameters that `fit` updates: s for the start probabilities,\n"
        "t for the transitions, and those of the emission parameters.",
    ),
    "init_params": (
        "str",
        "The letters of the parameters that `fit` initialises. The others start from the\n"
        "values that you assigned.",
    ),
    "implementation": (
        '{"log", "scaling"}',
        "Accepted as in hmmlearn. It changes no result.",
    ),
    "n_init": (
        "int, optional",
        "How many starts the search for the best fit tries. By default it chooses.",
    ),
    "stationary": (
        "bool",
        "Whether the chain starts in the stationary distribution of its transitions.",
    ),
    "fixed": (
        "dict, optional",
        'Values to hold, by parameter, such as `{"means": [[0.0], [np.nan]]}`. NaN is free.',
    ),
    "tied": (
        "dict, optional",
        'What states share, by parameter: True for all, as in `{"covars": True}`, or integer\n'
        "labels by state or by entry. Equal labels share a value, and -1 shares nothing.",
    ),
    "n_jobs": (
        "int, optional",
        "The number of threads; by default all usable cores. It changes no result.",
    ),
    # Settings of some estimators and emission families
    "emissionprob_prior": (
        "float or array-like of shape (K, M)",
        "The Dirichlet prior on each state's emission probabilities; 1 is flat.\n"
        "In a variational estimator, None means 1 / M.",
    ),
    "min_count": (
        "int, optional",
        "Pool the symbols seen fewer times than this, and unseen ones, in one last column.",
    ),
    "unknown_symbols": (
        '{"error", "missing"}',
        "Whether a symbol that the fit did not see is refused or counts as missing.",
    ),
    "covariance_type": (
        '{"spherical", "diag", "full", "tied"}',
        "The form of the covariances: one variance, a variance for each column, a full\n"
        "matrix, or one full matrix that is shared.",
    ),
    "min_covar": (
        "float, optional",
        "A fixed floor on the variances. By default the floor follows the data.",
    ),
    "means_prior": ("float or array-like", "The centre of the normal prior on the means."),
    "means_weight": (
        "float or array-like",
        "The weight of `means_prior`, as a number of pseudo-observations.",
    ),
    "covars_prior": (
        "float or array-like, optional",
        "The scale of the inverse-gamma or inverse-Wishart prior on the covariances.",
    ),
    "covars_weight": ("float or array-like, optional", "The weight of `covars_prior`."),
    "n_mix": ("int", "The number of mixture components in each state, M."),
    "weights_prior": (
        "float or array-like of shape (K, M)",
        "The Dirichlet prior on each state's mixture weights; 1 is flat.",
    ),
    "n_trials": (
        "int or array-like of int, optional",
        "The total of every row, or an array of totals. By default it is each row's sum.",
    ),
    "lambdas_prior": ("float or array-like", "A pseudo-count of events in each state."),
    "lambdas_weight": ("float or array-like", "A pseudo-count of rows in each state."),
    # Array functions
    "startprob": ("array-like of shape (K,)", "The distribution of the first state."),
    "transmat": (
        "array-like or sparse matrix of shape (K, K), or array-like of shape (T, K, K)",
        "The probability of going from the row's state to the column's. With a matrix for\n"
        "each row of data, `transmat[t]` leads into row t.",
    ),
    "log_emission": (
        "array-like of shape (T, K) or (B, T, K), or list of arrays",
        "log p(row | state), which is finite or -inf. A missing row is all zeros. A batch is\n"
        "a list, or is padded beyond `lengths`, and results by row then have the same form.",
    ),
    # Plots
    "index": (
        "array-like of shape (T,), optional",
        "Where the rows lie in time: rising numbers, dates, periods or durations. By default\n"
        "it is the index of a pandas object, if that is one of those, or else the row number.",
    ),
    "labels": ("array-like of shape (K,), optional", "A name for each state."),
    "ax": ("matplotlib.axes.Axes, optional", "Where to draw. By default, in a new figure."),
}


def shared_parameters(documented: Documented) -> Documented:
    """Give the bare names in a docstring's Parameters section their entries in `GLOSSARY`."""
    # There is no docstring under `python -OO`.
    head, title, rest = (documented.__doc__ or "").partition("Parameters\n")
    if not title:
        return documented
    section, blank, tail = rest.partition("\n\n")
    underline, *lines = section.split("\n")
    indent = underline.rstrip("-")
    expanded = [underline]
    for line in lines:
        names = line.removeprefix(indent)
        if not names or names[0] == " " or ":" in names:
            expanded.append(line)
            continue
        for name in names.replace(",", " ").split():
            kind, description = GLOSSARY[name]
            expanded.append(
                f"{indent}{name} : {kind}\n{description}".replace("\n", f"\n{indent}    ")
            )
    documented.__doc__ = head + title + "\n".join(expanded) + blank + tail
    return documented
