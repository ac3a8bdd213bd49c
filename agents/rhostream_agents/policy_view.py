"""An agent's policy and estimates: those of its learner, corrected for missing rewards."""

import copy
from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np

from rhostream_agents.agent import Agent
from rhostream_agents.learner import EVERY_ROW, Estimate, PlanningLearner, PlanType, Rows
from rhostream_agents.policies.distributions import (
    Distribution,
    get_best_actions,
    get_greedy_actions,
)
from rhostream_agents.policies.linear import AnyPolicy, LinearPolicy
from rhostream_agents.policy import Policy
from rhostream_agents.reward_statistics import (
    CHECKPOINT_INTERVAL,
    WINDOW_INTERVALS,
    RewardStatistics,
)
from rhostream_agents.safety.action_selection import Mode
from rhostream_agents.safety.advantage import (
    VERDICT_ESTIMATED,
    VERDICT_LAGGED,
    VERDICT_NO_ESTIMATE,
    VERDICT_NOT_COMPARED,
    Advantage,
    estimate_advantage,
)
from rhostream_agents.transitions import (
    EPISODE_END,
    AllowedActions,
    Array,
    State,
    expand_masks,
    get_allowed_actions,
)

RECENT_ROW_COUNT = 1000
PROBE_STATE_COUNT = 64
NOTE_UNCERTAIN = "a higher value rests on too few tries"
NOTE_MISSING_REWARDS = "an action with a higher value often gets no reward"
NOTE_FORBIDDEN = "an action with a higher value is not allowed"
OVERRIDDEN_CAVEAT = "it avoids actions that lose rewards, so this is its recent rate"


class PolicyView:
    """A read-only view, so a planning learner's results come from its last adopted plans."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._cached_flags: dict[str, tuple[int, bool]] = {}  # each with the agent's revision

    def get_distribution(self, state: State) -> Distribution:
        """Return the policy in `state`, without computing a whole table."""
        agent = self._agent
        if agent.is_frozen:
            return Distribution(self._get_state_preferences(state))
        distribution = agent.learner.get_distribution(state)
        if not (agent.missing_rewards.is_active and self._is_demoting(PlanType.BEHAVIOR)):
            return distribution
        rows = agent.problem.features.active(state)
        scores, epsilon, temperature, untried_first, _ = msgspec.structs.astuple(distribution)
        if not agent.problem.is_tiled:
            (demoted,) = agent.missing_rewards.demote_table(np.array([scores]), temperature, rows)
            return copy.replace(distribution, scores=demoted.tolist())
        policy = Policy(agent.learner.values(rows).preferences, epsilon, temperature, untried_first)
        if not np.array_equal(policy.table.sum(axis=0), scores, equal_nan=True):
            complete_policy = agent.learner.policy()
            assert isinstance(complete_policy, Policy)
            policy = copy.replace(complete_policy, table=complete_policy.table[rows])
        return self._demote_policy(policy, rows).get_row_distribution(list(range(len(rows))))

    def get_policy(self) -> AnyPolicy:
        """Return the policy to act on. The caller must still apply the `allow` formulas."""
        agent = self._agent
        policy = agent.learner.get_greedy_policy() if agent.is_frozen else agent.learner.policy()
        if not self._is_demoting(PlanType.EVALUATION if agent.is_frozen else PlanType.BEHAVIOR):
            return policy
        if isinstance(policy, LinearPolicy):
            return copy.replace(policy, demotion=agent.missing_rewards.get_demotion())
        if agent.is_frozen:
            return Policy(agent.missing_rewards.demote_preferences(policy.table))
        return self._demote_policy(policy, EVERY_ROW)

    def get_preferences(self, rows: Rows = EVERY_ROW) -> Array:
        """Return rows x actions, highest for the action to recommend, which is never a NaN."""
        problem = self._agent.problem
        preferences = self._demote_preferences(self._agent.learner.values(rows).preferences, rows)
        if problem.formulas.allow and not problem.is_tiled:
            masks = problem.formulas.restrict_masks(
                problem.get_bin_centers(rows), preferences[:, :0]
            )
            return np.where(masks, preferences, np.nan)
        return preferences

    def get_demotion_notes(self, rows: Rows = EVERY_ROW) -> dict[int, str]:
        """Return why the action with the highest value is not recommended, by index in `rows`."""
        if self._agent.problem.is_tiled:
            return {}
        values, preferences = self._agent.learner.values(rows)
        final_preferences = self.get_preferences(rows)
        indices = find_demoted_rows(values, final_preferences)
        notes = dict.fromkeys(indices, NOTE_FORBIDDEN)
        for table, note in (
            (self._demote_preferences(preferences, rows), NOTE_MISSING_REWARDS),
            (preferences, NOTE_UNCERTAIN),
        ):
            notes |= dict.fromkeys(find_demoted_rows(values, table) & indices, note)
        return notes

    def get_demotion_note(self, state: State) -> str:
        """Return why the action recommended in `state` has a lower value than another."""
        preferences = self._agent.learner.get_state_values(state).preferences.sum(axis=0).tolist()
        demoted = self._get_state_preferences(state)
        is_demoted = get_best_actions(preferences, None) != get_best_actions(demoted, None)
        return NOTE_MISSING_REWARDS if is_demoted else NOTE_UNCERTAIN

    def get_greedy_action(self, state: State, allowed: AllowedActions) -> int | None:
        return next(iter(get_best_actions(self._get_state_preferences(state), allowed)), None)

    def get_action_values(self, state: State) -> Array:
        return np.asarray(self._agent.learner.get_state_values(state).values.sum(axis=0))

    def measure_exploration(self) -> float | None:
        """Return the probability of a non-greedy action in recent states; None if none are kept."""
        learner = self._agent.learner
        if (
            not isinstance(learner, PlanningLearner)
            or (rows := learner.get_recent_rows(RECENT_ROW_COUNT)) is None
        ):
            return None
        rows = rows[:: len(rows) // PROBE_STATE_COUNT + 1]
        problem = self._agent.problem
        masks = problem.formulas.restrict_masks(
            rows.next_state, expand_masks(rows.next_allowed, problem.actions)
        )
        rates = []
        for state, mask in zip(map(tuple, rows.next_state.tolist()), masks.tolist(), strict=True):
            allowed = get_allowed_actions(mask)
            probabilities = self.get_distribution(state).get_probabilities(allowed)
            best_actions = get_best_actions(self._get_state_preferences(state), allowed)
            rates.append(1 - sum(probabilities[action] for action in best_actions))
        return sum(rates) / len(rates)

    def get_reward_rate(self) -> float | None:
        """Return the recently observed reward rate, in rho's unit."""
        learner = self._agent.learner
        if not (isinstance(learner, PlanningLearner) and learner.estimate().per_episode):
            return self._agent.statistics.reward_rate
        rows = learner.get_recent_rows(CHECKPOINT_INTERVAL * WINDOW_INTERVALS)
        ends = rows.find_flagged_rows(EPISODE_END) if rows else []
        return float(rows.reward[: ends[-1] + 1].sum() / len(ends)) if rows and ends else None

    def get_estimate(self) -> Estimate:
        agent = self._agent
        estimate = agent.learner.estimate()
        if not estimate.learns_rho:
            return estimate
        # The learner's rho may be that of actions which are avoided for their missing rewards.
        if self._get_flag(
            "overridden", lambda: agent.missing_rewards.is_overriding_learner(agent.learner)
        ):
            rho = self.get_reward_rate()
            return replace(
                estimate, rho=rho, interval=None, settled=False, caveat=OVERRIDDEN_CAVEAT
            )
        if estimate.settled is not None:
            return estimate
        has_converged = agent.convergence.has_converged(estimate.rho, estimate.td_error)
        return replace(estimate, settled=has_converged and not agent.has_diverged)

    def get_advantage(self) -> Advantage:
        agent = self._agent
        is_shadow = agent.config.mode is Mode.SHADOW  # every executed action is then a baseline
        if not (agent.guard.has_baseline or (is_shadow and agent.statistics.transition_count)):
            return Advantage()
        if (field_index := agent.guard.lag_detector.lagged_field) is not None:
            verdict = VERDICT_LAGGED.format(agent.problem.fields[field_index].name)
            return Advantage(verdict, agent.guard.reported_gain)
        if agent.config.loss_limit.is_enforced:
            return estimate_advantage(agent.guard)
        if not is_shadow:
            return Advantage(VERDICT_NOT_COMPARED, agent.guard.cumulative_gain)
        estimate = self.get_estimate()
        value = estimate.headroom
        if not isinstance(agent.learner, PlanningLearner) and estimate.settled:
            rate = self.get_reward_rate()
            value = None if estimate.rho is None or rate is None else estimate.rho - rate
        return Advantage(
            VERDICT_NO_ESTIMATE if value is None else VERDICT_ESTIMATED,
            agent.guard.cumulative_gain,
            value,
        )

    def _get_state_preferences(self, state: State) -> list[float]:
        rows = self._agent.problem.features.active(state)
        preferences = self._agent.learner.get_state_values(state).preferences
        scores: list[float] = self._demote_preferences(preferences, rows).sum(axis=0).tolist()
        return scores

    def _demote_preferences(self, preferences: Array, rows: Rows) -> Array:
        if self._is_demoting(PlanType.EVALUATION):
            return self._agent.missing_rewards.demote_preferences(preferences, rows)
        return preferences

    def _demote_policy(self, policy: Policy, rows: Rows) -> Policy:
        """Correct `policy` for missing rewards. Its table holds the feature rows `rows`."""
        column = [self._agent.problem.actions]
        temperature = policy.table[:, column] if policy.temperature is None else policy.temperature
        table = self._agent.missing_rewards.demote_table(policy.table, temperature, rows)
        return copy.replace(policy, table=table)

    def _is_demoting(self, plan_type: PlanType) -> bool:
        """Linear scores are finer than the counts, so they need a significant excess rate."""
        if self._agent.learner.has_linear_policy(plan_type):
            return self._get_flag("unequal", self._agent.missing_rewards.has_unequal_rates)
        return self._agent.missing_rewards.is_active

    def _get_flag(self, name: str, compute: Callable[[], bool]) -> bool:
        """Return `compute()`, once per revision; or False while no reward has gone missing."""
        agent = self._agent
        if not agent.missing_rewards.is_active:
            return False
        if self._cached_flags.get(name, (-1,))[0] != agent.revision:
            self._cached_flags[name] = agent.revision, compute()
        return self._cached_flags[name][1]


def find_demoted_rows(values: Array, preferences: Array) -> set[int]:
    """Return the rows in which the recommended action's value is below another's."""
    actions = get_greedy_actions(preferences)
    is_lower = values[np.arange(len(actions)), actions] < np.fmax.reduce(values, axis=1)
    return set(np.flatnonzero(is_lower & (actions >= 0)).tolist())


def get_rho_unit(estimate: Estimate, statistics: RewardStatistics) -> str:
    if estimate.per_episode:
        return "episode"
    return "time" if statistics.min_duration < 1 or statistics.max_duration > 1 else "step"


def describe_estimate(estimate: Estimate) -> str:
    """Return a description of rho's convergence status."""
    if not estimate.learns_rho:
        return "this learner does not estimate rho"
    if estimate.rho is None:
        return estimate.caveat or "no data yet"
    text = "settled" if estimate.settled else "not settled yet"
    text = f"not settled: {estimate.caveat}" if estimate.caveat else text
    return text + (f"; as of transition {estimate.as_of:,}" if estimate.as_of else "")
