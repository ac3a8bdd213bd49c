"""Declarations of states, actions and rewards, and validation of values. No I/O."""
