"""Estimating the gain of a plan, and validating its model on real transitions."""
