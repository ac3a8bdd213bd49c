"""Small operations-research problems: inventory, maintenance, routing, storage and scaling."""

from collections.abc import Iterator, Sequence
from itertools import product

from rhostream_envs.task import (
    Outcome,
    State,
    Task,
    check_argument,
    compute_poisson_pmf,
    compute_random_walk_step,
)


class Inventory(Task):
    """Order stock against Poisson demand; orders have a fixed cost, and leftovers cost too."""

    CAPACITY = 20
    ORDER_QUANTITIES = (0, 4, 8, 12)

    def __init__(self, demand: float = 3.0) -> None:
        check_argument(0 < demand <= 100, "demand must be above 0 and at most 100")
        actions = [f"order-{quantity}" for quantity in self.ORDER_QUANTITIES]
        super().__init__({"stock": self.CAPACITY + 1}, actions)
        self.mean_demand = demand

    def allowed(self, state: State) -> Sequence[int]:
        orders = enumerate(self.ORDER_QUANTITIES)
        return [action for action, quantity in orders if state[0] + quantity <= self.CAPACITY]

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        quantity = self.ORDER_QUANTITIES[action]
        stock = state[0] + quantity
        order_cost = 10 + 2 * quantity if quantity else 0
        for sales, probability in enumerate(compute_poisson_pmf(self.mean_demand, stock)):
            next_stock = stock - sales
            yield Outcome(probability, (next_stock,), 6 * sales - order_cost - 0.3 * next_stock)


class Maintenance(Task):
    """Run, service or replace a machine that earns less and breaks sooner as it wears."""

    RUN, SERVICE, REPLACE = range(3)
    MAX_WEAR = 8
    BROKEN = MAX_WEAR + 1

    def __init__(self) -> None:
        conditions = [*(f"wear-{wear}" for wear in range(self.MAX_WEAR + 1)), "broken"]
        super().__init__({"condition": conditions}, ["run", "service", "replace"])

    def allowed(self, state: State) -> Sequence[int]:
        return [self.REPLACE] if state[0] == self.BROKEN else range(3)

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        (wear,) = state
        if action == self.REPLACE:
            yield Outcome(1, (0,), -100 if wear == self.BROKEN else -40)
        elif action == self.SERVICE:
            yield Outcome(1, (max(wear - 3, 0),), -15)
        else:
            failure_probability = 0.002 * wear**2
            reward = 10 - wear / 2
            yield Outcome(failure_probability, (self.BROKEN,), reward)
            yield Outcome((1 - failure_probability) * 0.1, (min(wear + 1, self.MAX_WEAR),), reward)
            yield Outcome((1 - failure_probability) * 0.9, state, reward)


class Routing(Task):
    """Send each job to one of two queues that are served at different speeds."""

    MAX_LENGTH = 7

    def __init__(self, arrival: float = 0.6, speeds: Sequence[float] = (0.5, 0.25)) -> None:
        check_argument(len(speeds) == 2, f"speeds must list 2 probabilities, not {speeds!r}")
        self.event_probabilities = (arrival, *speeds)
        check_argument(
            all(0 <= probability <= 1 for probability in self.event_probabilities),
            f"arrival and speeds must be from 0 to 1, not {arrival!r} and {speeds!r}",
        )
        queues = ["first", "second"]
        super().__init__(dict.fromkeys(queues, self.MAX_LENGTH + 1), queues)

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        for events in product((0, 1), repeat=3):
            joint_probability = 1.0
            for event_count, probability in zip(events, self.event_probabilities, strict=True):
                joint_probability *= probability if event_count else 1 - probability
            arrival_count, *departure_counts = events
            admission_count = arrival_count * (state[action] < self.MAX_LENGTH)
            lengths = list(state)
            lengths[action] += admission_count
            next_state = tuple(
                max(length - departure_count, 0)
                for length, departure_count in zip(lengths, departure_counts, strict=True)
            )
            reward = 5 * admission_count - 0.3 * sum(next_state)
            yield Outcome(joint_probability, next_state, reward)


class Battery(Task):
    """Buy and sell energy as its price wanders; selling loses a tenth."""

    HOLD, BUY, SELL = range(3)
    CAPACITY = 7
    PRICES = (10, 20, 30, 45, 80)

    def __init__(self) -> None:
        levels = ["lowest", "low", "middle", "high", "highest"]
        super().__init__({"charge": self.CAPACITY + 1, "price": levels}, ["hold", "buy", "sell"])

    def allowed(self, state: State) -> Sequence[int]:
        return [self.HOLD] + [self.BUY] * (state[0] < self.CAPACITY) + [self.SELL] * (state[0] > 0)

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        charge, price_level = state
        next_charge = charge + (0, 1, -1)[action]
        reward = self.PRICES[price_level] * (0, -1, 0.9)[action]
        levels = range(len(self.PRICES))
        for probability, next_level in compute_random_walk_step(price_level, 0.25, levels):
            yield Outcome(probability, (next_charge, next_level), reward)


class Autoscaling(Task):
    """Start and stop replicas as the load wanders; each serves one request a step."""

    HOLD, START, STOP = range(3)
    REPLICA_DELTAS = (0, 1, -1)
    REPLICA_RANGE = range(1, 11)
    LOAD_RANGE = range(1, 9)

    def __init__(self) -> None:
        super().__init__(
            {"replicas": self.REPLICA_RANGE, "load": self.LOAD_RANGE}, ["hold", "start", "stop"]
        )

    def allowed(self, state: State) -> Sequence[int]:
        deltas = enumerate(self.REPLICA_DELTAS)
        return [action for action, delta in deltas if state[0] + delta in self.REPLICA_RANGE]

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        replica_count, load = state
        cost = replica_count + 3 * (action == self.START)
        for request_count, probability in enumerate(compute_poisson_pmf(load, 45)):
            served_count = min(request_count, replica_count)
            reward = 3 * served_count - 2 * (request_count - served_count) - cost
            for load_probability, next_load in compute_random_walk_step(load, 0.1, self.LOAD_RANGE):
                next_state = (replica_count + self.REPLICA_DELTAS[action], next_load)
                yield Outcome(probability * load_probability, next_state, reward)
