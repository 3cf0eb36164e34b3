"""Which of the user's covariates go to which part of a model."""

from typing import Any

from fasthmm._data import Dataset
from fasthmm._data.covariates import Coding, CovariateReader, Covariates
from fasthmm._model.model import Model
from fasthmm._typing import Array
from fasthmm.transitions.logit import by_default


def read_covariates(
    model: Model,
    covariates: Any,
    rows: Dataset | Array | None,
    coding: Coding,
    learn: bool,
    may_choose: bool,
    after: Covariates | None,
) -> Covariates | None:
    """What `model` uses of `covariates`, with most arguments as `CovariateReader` has them.

    With `may_choose`, constant transitions give way to a logit on the columns that no family names.
    """
    transitions, emission = model.transitions, model.emission
    family_keys, keys = emission.covariate_keys(), transitions.covariate_keys()
    if covariates is None:
        if transitions.refers_to_covariates() and transitions.takes_unnamed:
            raise ValueError("covariates are required, since this model has transition_coefs_")
        if transitions.takes_unnamed or (rows is not None and (family_keys or keys)):
            named = list(dict.fromkeys(family_keys + keys)) or "them"
            raise ValueError(f"covariates are required, since this model depends on {named}")
        return None
    takes_unnamed = may_choose or transitions.takes_unnamed
    if not (takes_unnamed or keys or (family_keys and rows is not None)):
        raise ValueError(
            "covariates were given, but this model has no transition_coefs_, nor another use for "
            "them: fit it with covariates, or set them"
        )
    if learn and not transitions.refers_to_covariates():
        # Only parameters that the fit keeps refer to the levels of the last one.
        is_kept = family_keys and any(value is not None for value in emission.values().values())
        coding = Coding(None, coding.levels if is_kept else None)
    own = None if takes_unnamed else keys
    reader = CovariateReader(
        covariates,
        rows,
        coding,
        family_keys,
        own,
        learn=learn,
        after=after,
        stationary=model.start.follows_transitions,
    )
    if may_choose and reader.unnamed():
        transitions = by_default(transitions, True)
    return reader.table(transitions.read)
