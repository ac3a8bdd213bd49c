"""The guard's account by the rules of release 0.1.0, and its conversion to format 2."""

import math
from collections.abc import Iterable

import numpy as np

from rhostream.storage.migrations.v1_to_v2.decoding import ACTOR_FLAGS, BY_LEARNER, PlainMap, Step

DEFAULT_MAX_LOSS = 0.02
BLOCK_STEPS = 100
CARRYOVER_STEPS = 100  # baseline steps after a learner's step that are charged to the learner
# The balance is capped at the larger of these multiples of the allowance and of the worst loss.
MAX_SAVED_ALLOWANCES = 200_000
MAX_SAVED_WORST_LOSSES = 1000

# The sizes and priors of a new comparison in format 2.
MAX_COMPARED_FIELDS = 8
HYPOTHESIS_PRIORS = np.tile(np.repeat([0.7, 0.27, 0.03], 2), 5)


class BlockRate:
    """The reward per unit of time over blocks of steps, with exponential forgetting."""

    def __init__(self, stored: PlainMap, memory_blocks: int) -> None:
        self._open_block: list[float] = stored["block"]  # reward, time and steps
        # Over complete blocks with reward r and time d: r, d, r*r, r*d, d*d and steps.
        self._sums: list[float] = stored["sums"]
        self._decay = 1 - 1 / memory_blocks
        self.block_count: int = stored["blocks"]

    @property
    def mean_duration(self) -> float:
        return self._sums[1] / self._sums[-1]

    def add_step(self, step: Step) -> bool:
        """Add `step`, and return whether it completed a block."""
        r, d, step_count = self._open_block
        r, d, step_count = self._open_block = [r + step.reward, d + step.duration, step_count + 1]
        if step_count < BLOCK_STEPS:
            return False
        terms = zip(self._sums, (r, d, r * r, r * d, d * d, BLOCK_STEPS), strict=True)
        self._sums = [total * self._decay + term for total, term in terms]
        self._open_block = [0, 0, 0]
        self.block_count += 1
        return True

    def compute_bound(self, standard_errors: float) -> float:
        """Return the rate of the complete blocks, plus `standard_errors` standard errors."""
        r, d, rr, rd, dd, _ = self._sums
        squared_residuals = max(0, rr - 2 * r / d * rd + (r / d) ** 2 * dd)
        return r / d + standard_errors * math.sqrt(squared_residuals) / d

    def convert_sums(self) -> PlainMap:
        reward, time, step_count = self._open_block
        return {
            "steps": float(self._sums[-1] + step_count),
            "time": float(self._sums[1] + time),
            "reward": float(self._sums[0] + reward),
        }


class GuardAccount:
    def __init__(self, stored: PlainMap, settings: PlainMap) -> None:
        max_loss = settings.get("max_loss")
        if isinstance(max_loss, dict):
            self._max_loss_fraction = 0.0
            self._max_loss_per_step = max_loss["per_step"]
        else:
            self._max_loss_fraction = DEFAULT_MAX_LOSS if max_loss is None else max_loss
            self._max_loss_per_step = 0.0
        self._is_enforced = settings.get("mode") in (None, "guarded")
        self.is_engaged: bool = stored["engaged"]
        self._carryover_steps: dict[str, int] = stored["aftermath"]  # remaining, by source
        self._balance: float = stored["slack"]
        self._min_reward: float = stored["lowest"]
        self._worst_loss: float = stored["worst"]  # per step
        self._allowance: float = stored["allowance"]  # per step
        self._charge_rate: float = stored["charge"]  # per unit of time
        self._baseline = BlockRate(stored["baseline"], memory_blocks=500)
        self._recent_baseline = BlockRate(stored["baseline_of_late"], memory_blocks=20)
        self._learner = BlockRate(stored["learner"], memory_blocks=100)

    def add_steps(self, source: str, steps: Iterable[Step]) -> None:
        for step in steps:
            if step.flags & ACTOR_FLAGS:
                self._add_step(source, step)

    def _add_step(self, source: str, step: Step) -> None:
        self.is_engaged = True
        self._min_reward = min(self._min_reward, step.reward)
        by_learner = step.flags & BY_LEARNER
        carryover = self._carryover_steps.get(source, 0)
        self._carryover_steps[source] = CARRYOVER_STEPS if by_learner else max(0, carryover - 1)
        if by_learner:
            self._learner.add_step(step)
        if not (by_learner or carryover):
            self._measure_baseline(step)
        elif self._is_enforced and self._baseline.block_count:
            loss = self._charge_rate * step.duration - step.reward
            self._balance -= loss
            self._worst_loss = max(self._worst_loss, loss)
        max_balance = max(
            MAX_SAVED_ALLOWANCES * self._allowance, MAX_SAVED_WORST_LOSSES * self._worst_loss
        )
        self._balance = min(self._balance + self._allowance, max_balance)

    def _measure_baseline(self, step: Step) -> None:
        overall = self._baseline
        recent = self._recent_baseline
        recent.add_step(step)
        if overall.add_step(step):
            self._charge_rate = max(overall.compute_bound(1.5), recent.compute_bound(-2))
            magnitude = min(abs(overall.compute_bound(0)), abs(recent.compute_bound(0)))
            relative_loss = self._max_loss_fraction * magnitude * overall.mean_duration
            self._allowance = self._max_loss_per_step + relative_loss
            step_charge = self._charge_rate * overall.mean_duration
            self._worst_loss = max(step_charge - self._min_reward, self._allowance)

    def forfeit_steps(self, step_count: int) -> None:
        """Charge for steps of the learner whose reward never arrived."""
        if self._is_enforced:
            self._balance -= step_count * self._worst_loss

    def remove_source(self, source: str) -> None:
        self._carryover_steps.pop(source, None)

    def convert_guard(self, field_count: int) -> PlainMap:
        """Return the guard of format 2.

        The comparison of format 1 was not randomized, so only its balance and rates carry over.
        """
        field_count = min(field_count, MAX_COMPARED_FIELDS)
        baseline_sums = {"steps": 0.0, "time": 0.0, "reward": 0.0}
        trial = {
            "by_episode": False,
            "blocks": _build_empty_blocks(field_count),
            "comparison": _build_empty_comparison(field_count),
            "exogenous": [],
            "proposed": [],
            "arms": [
                {"steps": 0, "pauses": 0, "usual": sums}
                for sums in (baseline_sums, self._learner.convert_sums())
            ],
            "rule_alone": self._baseline.convert_sums(),
            **dict.fromkeys(("gain", "square", "young", "unspent", "shocks", "lost"), 0.0),
            **dict.fromkeys(("lowest_ever", "lowest_of_late"), math.inf),
            **dict.fromkeys(("since_a_try", "since_baseline", "lean_until"), 0),
        }
        return {
            "engaged": self.is_engaged,
            "learner_acted": False,
            "terminated": None,
            "trial": trial,
            **dict.fromkeys(("earned", "of_the_rule", "gained_before", "allowed"), 0.0),
            "credit": float(self._balance),
            "outlook": {
                "balance": float(self._balance),
                **dict.fromkeys(("allowance", "risk", "spread", "most_share"), 0.0),
            },
        }


def _build_empty_blocks(field_count: int) -> PlainMap:
    return {
        "sums": np.zeros((2, 19 + field_count)),
        "sources": np.zeros((0, 13 + field_count)),
        "fleet": np.zeros(3),
        "seen": np.zeros((5, field_count)),
        "count": 0,
        "lows": np.full(2, math.inf),
        "covariates": [],
    }


def _build_empty_comparison(field_count: int) -> PlainMap:
    hypothesis_count = len(HYPOTHESIS_PRIORS)
    state_size = 14 + field_count
    return {
        "state": np.zeros((hypothesis_count, state_size)),
        "covariance": np.zeros((hypothesis_count, state_size, state_size)),
        **{key: np.zeros((hypothesis_count, 2)) for key in ("noise", "surprise", "calm_noise")},
        "unseen": np.zeros(hypothesis_count),
        "log_weights": np.log(HYPOTHESIS_PRIORS),
        "within": 0.0,
        "blocks": [0, 0],
        "age": 0,
        "size": 0.0,
        "units": np.zeros(1 + field_count),
    }
