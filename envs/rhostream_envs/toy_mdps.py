"""Small Markov decision processes that are designed to test a learner."""

from collections.abc import Iterator

import numpy as np

from rhostream_envs.task import Outcome, State, Task, check_argument


class PrinterMail(Task):
    """Choose between a short loop that pays little and a long one that pays more for each step.

    Only the action at home matters. Below discount 0.80274 the printer loop has the higher return.
    """

    def __init__(self) -> None:
        locations = ["home", *(f"printer-{n}" for n in range(1, 5))]
        locations += [f"mail-{n}" for n in range(1, 10)]
        super().__init__({"place": locations}, ["printer", "mail"])

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        (location,) = state
        reward = {4: 5.0, 13: 20.0}.get(location, 0.0)
        next_location = 0 if reward else location + 1 if location else (1, 5)[action]
        yield Outcome(1, (next_location,), reward)


class RiverSwim(Task):
    """Swim upstream to a large reward, or drift to a tiny one: a test of exploration."""

    def __init__(self, length: int = 6) -> None:
        check_argument(
            isinstance(length, int) and length >= 2, "length must be a whole number, 2 or more"
        )
        super().__init__({"position": length}, ["left", "right"])
        self.goal = length - 1

    def outcomes(self, state: State, action: int) -> list[Outcome]:
        (position,) = state
        if action == 0:
            return [Outcome(1, (max(position - 1, 0),), 0.0 if position else 0.005)]
        boundary_probabilities = {0: (0, 0.4, 0.6), self.goal: (0.4, 0.6, 0)}
        probabilities = boundary_probabilities.get(position, (0.05, 0.6, 0.35))
        return [
            Outcome(probability, (position + offset,), float(position == self.goal))
            for offset, probability in enumerate(probabilities, -1)
            if probability
        ]


class RandomMdp(Task):
    """Random successors and noisy random rewards; `layout` picks which task of the family."""

    def __init__(
        self, states: int = 20, actions: int = 3, successors: int = 3, layout: int = 0
    ) -> None:
        check_argument(1 <= successors <= states, "successors must be from 1 to states")
        super().__init__({"state": states}, [f"a{n}" for n in range(actions)])
        rng = np.random.default_rng(layout)
        self.next_states = rng.integers(states, size=(states, actions, successors))
        self.next_states[:, 0, 0] = (np.arange(states) + 1) % states  # makes the MDP communicating
        self.probabilities = rng.dirichlet(np.ones(successors), (states, actions))
        self.rewards = rng.random((states, actions))

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        pair = state[0], action
        mean_reward = float(self.rewards[pair])
        successors = zip(self.probabilities[pair], self.next_states[pair], strict=True)
        for probability, next_state in successors:
            for noise in (-0.25, 0.25):
                yield Outcome(float(probability) / 2, (int(next_state),), mean_reward + noise)
