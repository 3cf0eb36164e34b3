"""Which of the user's covariates go to which part of a model."""

from typing import Any

from fasthmm._data import Dataset
from fasthmm._data.covariates import Coding, CovariateReader, Covariates
from fasthmm._model.model import Model
from fasthmm._typing import Array
from fasthmm.transitions.logit import by_default


def refuse_lack(model: Model, has_rows: bool) -> None:
    """Refuse a call without covariates, if `model` needs them. Named ones serve only for rows."""
    if model.transitions.takes_unnamed:
        has_coefs = model.transitions.refers_to_covariates()
        reason = "this model has transition_coefs_" if has_coefs else "the transitions use them"
        raise ValueError(f"covariates are required, since {reason}")
    if has_rows and (keys := model.emission.covariate_keys() + model.transitions.covariate_keys()):
        named = list(dict.fromkeys(keys))
        raise ValueError(f"covariates are required, since this model depends on {named}")


def read_covariates(
    model: Model,
    covariates: Any,
    rows: Dataset | Array | None,
    coding: Coding,
    learn: bool,
    may_choose: bool,
    after: Covariates | None,
) -> Covariates:
    """What `model` uses of `covariates`, with most arguments as `CovariateReader` has them.

    With `may_choose`, constant transitions give way to a logit on the columns that no family names.
    """
    transitions, emission = model.transitions, model.emission
    family_keys, keys = emission.covariate_keys(), transitions.covariate_keys()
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
