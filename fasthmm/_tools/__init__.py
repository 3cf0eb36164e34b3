"""Public functions that make, change or compare whole estimators."""
