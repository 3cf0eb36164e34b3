"""."""

from fasthmm.estimators.training import Training


class Keeping(Training):
    pass
