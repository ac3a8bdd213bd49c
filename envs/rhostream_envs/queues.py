"""Uniformized queues: each step is one event, so an action's effect is small and infrequent."""

from collections.abc import Iterator, Sequence
from typing import Any

from rhostream_envs.task import Outcome, State, Task


def _apply_deltas(state: State, deltas: dict[int, int]) -> State:
    return tuple(length + deltas.get(queue, 0) for queue, length in enumerate(state))


class Admission(Task):
    """Admit or turn away customers of a hundred servers, one event at a time."""

    SERVER_COUNT = 100
    PAYMENTS = (0, 1, 2, 4, 8)  # by the waiting customer's class; class 0 is no customer
    ARRIVAL_RATE = 1 / 6  # per customer class
    SERVICE_RATE = 1 / 300  # per busy server

    def __init__(self) -> None:
        classes = ["nobody", *(f"pays-{payment}" for payment in self.PAYMENTS[1:])]
        super().__init__({"busy": self.SERVER_COUNT + 1, "waiting": classes}, ["reject", "accept"])

    def allowed(self, state: State) -> Sequence[int]:
        return range(2 if state[1] and state[0] < self.SERVER_COUNT else 1)

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        busy_count = state[0] + action
        reward = self.PAYMENTS[state[1]] * action
        for customer_class in range(1, len(self.PAYMENTS)):
            yield Outcome(self.ARRIVAL_RATE, (busy_count, customer_class), reward)
        yield Outcome(busy_count * self.SERVICE_RATE, (busy_count - 1, 0), reward)
        yield Outcome((self.SERVER_COUNT - busy_count) * self.SERVICE_RATE, (busy_count, 0), reward)

    def rule(self, state: Any) -> int:
        """Accept customers who pay 4 or 8."""
        return int(self.PAYMENTS[state["waiting"]] >= 4 and state["busy"] < self.SERVER_COUNT)


class CrissCross(Task):
    """One server shares its time between two queues, of which the first feeds a third."""

    MAX_LENGTH = 30
    ARRIVAL_RATE = 0.6 / 4.2
    SHARED_SERVICE_RATE = 2 / 4.2
    DOWNSTREAM_SERVICE_RATE = 1 / 4.2

    def __init__(self) -> None:
        fields: dict[str, Any] = {f"queue_{n}": self.MAX_LENGTH + 1 for n in (1, 2, 3)}
        super().__init__(fields, ["first-1", "first-3"])

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        is_serving_first = state[0] > 0 and (action == 0 or state[2] == 0)
        for probability, deltas in (
            (self.ARRIVAL_RATE, {0: 1}),
            (self.ARRIVAL_RATE, {2: 1}),
            (self.SHARED_SERVICE_RATE, {0: -1, 1: 1} if is_serving_first else {2: -1}),
            (self.DOWNSTREAM_SERVICE_RATE, {1: -1}),
        ):
            next_state = _apply_deltas(state, deltas)
            is_valid = min(next_state) >= 0 and max(next_state) <= self.MAX_LENGTH
            yield Outcome(probability, next_state if is_valid else state, -sum(state))


class ShortestQueue(Task):
    """Send each arrival to one of five queues."""

    QUEUE_COUNT = 5
    MAX_LENGTH = 9
    OVERFLOW_COST = 200
    ARRIVAL_RATE = 4 / 9
    SERVICE_RATE = 1 / 9

    def __init__(self) -> None:
        queue_numbers = range(1, self.QUEUE_COUNT + 1)
        fields: dict[str, Any] = {f"queue_{n}": self.MAX_LENGTH + 1 for n in queue_numbers}
        super().__init__(fields, [f"to-{n}" for n in queue_numbers])

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        reward = -sum(state)
        if state[action] == self.MAX_LENGTH:
            yield Outcome(self.ARRIVAL_RATE, state, reward - self.OVERFLOW_COST)
        else:
            yield Outcome(self.ARRIVAL_RATE, _apply_deltas(state, {action: 1}), reward)
        for queue, length in enumerate(state):
            yield Outcome(self.SERVICE_RATE, _apply_deltas(state, {queue: -min(length, 1)}), reward)

    def rule(self, state: Any) -> int:
        """Join the shortest queue."""
        lengths = [state[name] for name in self.state_names]
        return lengths.index(min(lengths))
