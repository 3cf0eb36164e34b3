"""The normal distribution's densities, moments and floors, for the families built on it."""
