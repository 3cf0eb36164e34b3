"""The machinery behind `estimators.hooks`. Nothing here runs unless a hook is in use."""
