"""What the families that are built on the normal distribution share.

`density` and `moments` are the E-step for complete rows, and `gaps` extends them to missing values.
`matrices` has the linear algebra, `floors` the least variances, `covariance_types` the shapes of
covariances, and `rows` the masks of blank and lagged rows.
"""
