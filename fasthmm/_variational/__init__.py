"""Components for variational Bayes, in which the parameters have posterior distributions.

Each extends a maximum-likelihood component. It keeps that one's parameters as the posterior's
centre and adds how much data the centre rests on, so fitting treats both kinds alike.
"""
