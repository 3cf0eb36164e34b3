"""How the hidden state starts and moves."""

from fasthmm.transitions.constant import Transitions

__all__ = ["Transitions"]
