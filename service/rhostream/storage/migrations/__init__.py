"""Migrations between the stored formats, each from one format to the next.

A migration takes decoded plain data (dicts, lists, numbers and arrays) and returns plain data. It
spells out the stored names, flags and constants of its two formats and imports nothing else from
rhostream, so that no later change to a class can change what an old store means. Only
`recovery.py` converts the result into the current classes.
"""
