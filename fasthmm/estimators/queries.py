"""."""

from fasthmm.estimators.training import Training


class Queries(Training):
    pass
