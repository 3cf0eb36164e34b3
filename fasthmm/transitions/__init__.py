"""Transition models: how the hidden chain passes from state to state."""

from fasthmm._model.chain import Transitions
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.continuous import ContinuousTime
from fasthmm.transitions.logit import Logit
from fasthmm.transitions.semi_markov import SemiMarkov

__all__ = ["Constant", "ContinuousTime", "Logit", "SemiMarkov", "Transitions"]

Transitions.__module__ = __name__
