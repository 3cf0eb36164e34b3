"""The ways to give every lane the vectors that it starts from. `engine.sweep` chooses."""
