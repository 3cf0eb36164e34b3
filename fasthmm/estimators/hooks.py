"""."""

from fasthmm.estimators.training import Training


class Hooks(Training):
    pass
