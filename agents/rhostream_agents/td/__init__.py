"""Temporal-difference learners. Each update rule has a module, with its equation and its kernel."""
