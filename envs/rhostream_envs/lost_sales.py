"""The lost-sales inventory problem, whose state dimension equals the order lead time."""

from collections.abc import Iterator
from typing import Any

from rhostream_envs.task import Outcome, State, Task, check_argument, compute_poisson_pmf


class LostSales(Task):
    """Order stock that arrives `lead` steps later; demand that is not met is lost."""

    CAPACITY = 30
    MAX_ORDER = 10
    MEAN_DEMAND = 5.0
    MAX_DEMAND = 22  # a higher demand has probability 4e-9
    HOLDING_COST = 1
    LOST_SALE_COST = 4

    def __init__(self, lead: int = 2, noise: int = 0) -> None:
        check_argument(lead in (2, 3, 4), "lead must be 2, 3 or 4")
        pipeline_fields = {f"due_{steps}": self.MAX_ORDER + 1 for steps in range(1, lead)}
        actions = [f"order-{quantity}" for quantity in range(self.MAX_ORDER + 1)]
        super().__init__({"stock": self.CAPACITY + 1, **pipeline_fields}, actions, noise)
        self._base_stock = {2: 16, 3: 20, 4: 25}[lead]
        self._demand_probabilities = compute_poisson_pmf(self.MEAN_DEMAND, self.MAX_DEMAND)

    def outcomes(self, state: State, action: int) -> Iterator[Outcome]:
        stock, delivery, *later_deliveries = state
        for demand, probability in enumerate(self._demand_probabilities):
            surplus = max(stock - demand, 0)
            shortage = max(demand - stock, 0)
            cost = self.HOLDING_COST * surplus + self.LOST_SALE_COST * shortage
            next_stock = min(surplus + delivery, self.CAPACITY)
            yield Outcome(probability, (next_stock, *later_deliveries, action), -cost)

    def rule(self, state: Any) -> int:
        """Apply a base-stock policy: order up to a fixed total of stock and outstanding orders."""
        total: int = sum(state[name] for name in self.state_names[: len(self.field_ranges)])
        return min(max(self._base_stock - total, 0), self.MAX_ORDER)
