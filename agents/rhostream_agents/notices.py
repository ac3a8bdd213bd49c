"""Events for the guard that are logged beside transitions."""

from rhostream_agents.schemas import Schema


class Notice(Schema, array_like=True):
    """An event for the guard, which is applied before the transition at `row`."""

    row: int
    forfeited_count: int  # the number of learner steps that were lost without a record
    ended_streams: list[int]
    covariates: list[int] | None  # the fields that the comparison adjusts for, if they change
