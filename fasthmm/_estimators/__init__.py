"""The estimators' layers. Users import them from `fasthmm`, `fasthmm.hmm` and `fasthmm.base`."""
