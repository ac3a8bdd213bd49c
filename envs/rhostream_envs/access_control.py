"""The access-control queue (Sutton and Barto, Reinforcement Learning: An Introduction)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rhostream_envs.task import Outcome, State, Task, check_argument

REJECT, ACCEPT = range(2)


class AccessControl(Task):
    """Admit or turn away customers who pay differently for the same few servers.

    A fraction `h` of customers pays the last of `payments`; the other payments are equally likely.
    In each step, every busy server becomes free with probability `p`.
    """

    def __init__(
        self,
        servers: int = 10,
        p: float = 0.06,
        h: float = 0.5,
        payments: Sequence[float] = (1, 2, 4, 8),
        noise: int = 0,
    ) -> None:
        check_argument(
            isinstance(servers, int) and 1 <= servers <= 1000, "servers must be 1 to 1000"
        )
        check_argument(0 < p <= 1, "p must be above 0 and at most 1")
        check_argument(0 <= h <= 1, "h must be from 0 to 1")
        check_argument(len(payments) >= 2, "payments must list at least two amounts")
        fields: dict[str, Any] = {"free": servers + 1, "priority": len(payments)}
        super().__init__(fields, ["reject", "accept"], noise)
        self.server_count = servers
        self.release_probability = p
        self.payments = [float(payment) for payment in payments]
        self.priority_probabilities = [(1 - h) / (len(payments) - 1)] * (len(payments) - 1) + [h]

    def starts(self) -> list[tuple[float, State]]:
        return [
            (probability, (self.server_count, priority))
            for priority, probability in enumerate(self.priority_probabilities)
        ]

    def allowed(self, state: State) -> Sequence[int]:
        return (REJECT, ACCEPT) if state[0] else (REJECT,)

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        free_count, priority = state
        reward = self.payments[priority] if action == ACCEPT else 0.0
        busy_count = self.server_count - free_count + (action == ACCEPT)
        for release_count in range(busy_count + 1):
            binomial_probability = (
                math.comb(busy_count, release_count)
                * self.release_probability**release_count
                * (1 - self.release_probability) ** (busy_count - release_count)
            )
            for next_priority, probability in enumerate(self.priority_probabilities):
                next_state = (self.server_count - busy_count + release_count, next_priority)
                yield Outcome(binomial_probability * probability, next_state, reward)
