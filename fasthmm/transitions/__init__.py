"""How the hidden chain starts, and how it passes from state to state."""
