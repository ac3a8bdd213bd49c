"""Simulations of agents in environments, for the commands that run experiments."""
