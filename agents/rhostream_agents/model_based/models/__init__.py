"""Dynamics models: a table of counts, and a regression on raw readings."""
