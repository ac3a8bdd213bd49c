"""Planners, which turn a dynamics model into action values."""
