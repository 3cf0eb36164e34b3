"""Adapters to hmmlearn's interface: its subclass hooks, and its computed attributes."""
