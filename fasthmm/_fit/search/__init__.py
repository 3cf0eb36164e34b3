"""The search for the best optimum: starts, moves between optima, and tied values."""
