"""The machinery of `Regression`.

`design` holds the covariates and the sums for a Newton step, which `normal` uses for the identity
link and `links` for the others.
"""
