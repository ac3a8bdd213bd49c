"""Lowering the scores of actions whose rewards go missing more often than the others'."""

import numpy as np

from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array

MAX_UNTRIED_EXCESS = 0.25  # an untried action with a higher excess is demoted to the floor


class Demotion(Schema):
    excess: Array  # rows x actions: the rate of missing rewards, above that of the row's best
    margin: float


def demote_scores(scores: Array, excess: Array, margin: float | Array) -> Array:
    """Move each of `scores` the fraction `excess` of the way to a floor below its row.

    The floor is the row's lowest score, minus the row's range, minus `margin`.
    """
    lowest = np.fmin.reduce(scores, axis=1, keepdims=True)
    floor = lowest - (np.fmax.reduce(scores, axis=1, keepdims=True) - lowest) - margin
    demoted: Array = scores - excess * (scores - floor)
    np.copyto(demoted, floor, where=np.isnan(demoted) & (excess > MAX_UNTRIED_EXCESS))
    return demoted
