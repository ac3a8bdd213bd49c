"""Encodings of the declared fields' values as the rows that a learner indexes."""
