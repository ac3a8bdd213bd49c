"""Tasks that were not used to tune the default learner's constants."""

from rhostream_envs.task import Outcome, Task, compute_poisson_pmf, compute_random_walk_step


class Grid(Task):
    """A slippery 7 x 7 gridworld. Cell (6, 6) pays 10 and (2, 2) pays 1; both lead to (0, 0)."""

    def __init__(self):
        super().__init__({"x": 7, "y": 7}, ["west", "east", "south", "north"])

    def outcomes(self, state, action):
        if state in ((6, 6), (2, 2)):
            yield Outcome(1, (0, 0), 10 if state == (6, 6) else 1)
            return
        for direction, (dx, dy) in enumerate([(-1, 0), (1, 0), (0, -1), (0, 1)]):
            next_state = min(max(state[0] + dx, 0), 6), min(max(state[1] + dy, 0), 6)
            yield Outcome(0.85 if direction == action else 0.05, next_state, 0)


class Pricing(Task):
    """Up to 12 seats, sold at one of three prices. Demand is a random walk.

    One seat is restocked at each step.
    """

    def __init__(self):
        super().__init__({"seats": 13, "demand": 3}, ["cheap", "fair", "dear"])

    def outcomes(self, state, action):
        seat_count, demand = state
        price = (4, 7, 11)[action]
        mean_sales = (2.0, 1.0, 0.4)[action] * (0.5 + 0.5 * demand)
        for sales, sales_probability in enumerate(compute_poisson_pmf(mean_sales, seat_count)):
            for demand_probability, next_demand in compute_random_walk_step(demand, 0.15, range(3)):
                next_state = min(seat_count - sales + 1, 12), next_demand
                yield Outcome(sales_probability * demand_probability, next_state, price * sales)


class Fishery(Task):
    """A fish stock with logistic growth. A large catch pays now, and reduces later catches."""

    def __init__(self):
        super().__init__({"stock": 16}, ["rest", "light", "heavy"])

    def outcomes(self, state, action):
        (stock,) = state
        catch = min(stock, (0, 1, 3)[action])
        remainder = stock - catch
        growth_probability = 0.05 + 0.9 * remainder * (15 - remainder) / 56.25 * 0.8
        reward = catch * (1 + stock / 30)
        yield Outcome(growth_probability, (min(remainder + 2, 15),), reward)
        yield Outcome(1 - growth_probability, (remainder,), reward)
