"""."""

from fasthmm.estimators.training import Training


class Online(Training):
    pass
