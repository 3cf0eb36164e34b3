"""The start of a semi-Markov fit, from the fit of a plain HMM with the same emissions.

That HMM is the semi-Markov model with geometric stays. From there EM on negative binomial stays
can only gain, and finds how regular they are before a stiffer family commits to their lengths.
Where states overlap, only their durations tell them apart, and the plain HMM may mislead.
"""

from collections.abc import Set
from dataclasses import replace
from typing import Any

import numpy as np

from fasthmm._fit.em import Run, Stop
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm.emissions import Categorical, NegativeBinomial
from fasthmm.transitions import Constant
from fasthmm.transitions.semi_markov import PREFIX

_MOST_STEPS, _SETTLED = 30, 0.1  # Of a trial, and its gain in two steps.
_TIME_SCALES = 2 ** np.array([-1.5, -1, -0.5, 0.5, 1, 1.5])
_LEAST_LENGTH = 1.1  # The plain HMM must be able to stay, where a stay can be of any length.


def plain_model(template: Model, free: Set[str]) -> tuple[Model, Set[str]]:
    """The HMM that allows the same switches, ready to be fitted, and its free parameters.

    Durations that are given hold its mean stays, so that it looks for states of such lengths.
    """
    part: Any = template.transitions
    n_states, constraints = template.n_states, template.constraints
    has_durations = next(iter(part.durations.values().values())) is not None
    matrix = None
    if has_durations or part.transmat is not None:
        flat = np.full((n_states, n_states), 1 / n_states)
        part = part.filled(flat if part.transmat is None else None)
        matrix = part.markov_matrix(np.maximum(part.mean_durations(), _LEAST_LENGTH))
    if constraints is not None:
        constraints = constraints.without("transmat")
    plain = Constant(matrix).prepare(n_states, None)
    free = free - part.values().keys() | (set() if has_durations else {"transmat"})
    return template._replace(transitions=plain, constraints=constraints), free


def best_start(
    template: Model, plain: Model, source: Observations, free: Set[str], n_steps: int
) -> Model:
    """`template`, with all that is unset taken from `plain` and from a few steps of EM."""
    part: Any = template.transitions
    matrix, family, constraints = plain.values()["transmat"], part.durations, template.constraints
    if (
        constraints
        and (fixed := constraints.fixed_entries().get(PREFIX + "emissionprob")) is not None
    ):
        family = replace(family, n_symbols=fixed.size // template.n_states)

    def joined(model: Model, transitions: Any) -> Model:
        return model._replace(transitions=transitions, constraints=constraints).constrained()

    def trial(model: Model, names: Set[str]) -> Run:
        run = Run.alone(model, source, names, accelerated=True, n_steps=0)
        run.advance(min(n_steps, _MOST_STEPS), Stop(least_progress=_SETTLED * source.mean_weight))
        return run

    direct = joined(plain, part.replace(durations=family).filled(matrix))
    is_open = all(value is None for value in family.values().values())
    if not (n_steps and is_open) or type(family) is NegativeBinomial:
        return direct
    geometric = part.replace(durations=NegativeBinomial()).filled(matrix)
    found = trial(joined(plain, geometric), free | geometric.values().keys() - {"transmat"}).model
    part = found.transitions
    detour = joined(found, part.replace(durations=family).filled_like(part.durations))
    if type(family) is Categorical:
        return detour
    return max(trial(direct, free), trial(detour, free), key=lambda run: run.objective).start


def to_search(template: Model, fitted: Model) -> Model | None:
    """The template for a search among semi-Markov models, unless durations were given."""
    part: Any = template.transitions
    if any(value is not None for value in part.durations.values().values()):
        return None
    if (table := fitted.values().get(PREFIX + "emissionprob")) is not None:
        part = part.replace(durations=replace(part.durations, n_symbols=table.shape[1]))
    return template._replace(transitions=part)


def rescaled(blank: Model, fitted: Model) -> list[Model]:
    """Starts from `fitted` with longer and shorter stays. `blank` has its durations unset.

    Regular stays lock on to a rhythm in the data, and EM cannot leave it for another.
    """
    part: Any = fitted.transitions
    lengths = (np.maximum(scale * part.mean_durations(), _LEAST_LENGTH) for scale in _TIME_SCALES)
    chains = (blank.transitions.filled(part.markov_matrix(each)) for each in lengths)
    return [fitted._replace(transitions=chain).constrained() for chain in chains]
