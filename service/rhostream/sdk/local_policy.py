"""The policy that an in-process agent acts on, which takes in transitions only when it must."""

import msgspec
from msgspec import field

from rhostream.core.state import AgentState
from rhostream.protocol.transitions import SequencePosition
from rhostream.sdk.local_log import LocalLog
from rhostream_agents.learner import PlanningLearner, PlanType
from rhostream_agents.notices import Notice
from rhostream_agents.policies.distributions import Distribution
from rhostream_agents.policies.linear import AnyPolicy
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import UNREWARDED, State, Transition, Transitions

SYNC_PERIOD = 1000  # transitions
MAX_CHANGED_STATES = 2000  # bounds memory for a caller that observes without acting


class PolicySync(Schema):
    """When acting next takes in new transitions. Only acting and observing change it.

    A read or a save also makes the learner learn them, but must not bring that moment forward.
    """

    unseen_count: int = 0  # transitions since acting last took them in
    max_unseen_count: int = 0  # the `unseen_count` at which it must
    period_count: int = 0  # transitions since the last periodic synchronization
    has_local_updates: bool = msgspec.field(default=True, name="learns_locally")
    changed_states: set[State] = field(default_factory=set)
    # Of held outliers, which any later transition may release to the learner.
    outlier_states: set[State] = field(default_factory=set)
    # By source. A learner may be holding that transition back.
    last_states: dict[str, State] = field(default_factory=dict)


class LocalPolicy:
    def __init__(self, state: AgentState, log: LocalLog) -> None:
        self._agent = state.agent
        self._view = state.policy_view
        self._log = log
        self._is_planner = isinstance(state.agent.learner, PlanningLearner)
        self._is_discrete = state.settings.spaces.is_discrete
        log.before_learning = self._pin_policy
        self.sync = PolicySync()
        self.pinned_policy: AnyPolicy | None = None  # as acting last saw it, if learning went on

    def get_distribution(self, state: State) -> Distribution:
        sync = self.sync
        # Readings in one bin are different states, but share their values.
        is_changed = sync.changed_states and (
            state in sync.changed_states or state in sync.outlier_states or not self._is_discrete
        )
        if is_changed or sync.unseen_count >= sync.max_unseen_count:
            if sync.max_unseen_count and not self._is_planner and self._log.update_learner():
                sync.max_unseen_count = max(sync.max_unseen_count - sync.unseen_count, 1)
                sync.unseen_count = 0
                sync.changed_states.clear()
            else:
                self._refresh_policy()
        if self.pinned_policy:
            return self.pinned_policy.get_distribution(self._agent.problem, state)
        return self._view.get_distribution(state)

    def add_row(self, row: Transition, source: str, position: SequencePosition | None) -> None:
        sync = self.sync
        if sync.period_count >= SYNC_PERIOD:
            sync.period_count = 0
            self.synchronize_policy()
        if not self._log.add_row(row, source, position):
            return
        sync.unseen_count += 1
        sync.period_count += 1
        if row.flags & UNREWARDED:  # it changes the ranking in every state
            sync.max_unseen_count = 0
        if sync.has_local_updates:
            changed_states = sync.changed_states
            changed_states.add(sync.last_states.get(source, row.state))
            changed_states.add(row.state)
            sync.last_states[source] = row.state
            if len(changed_states) > MAX_CHANGED_STATES:
                sync.max_unseen_count = 0
                changed_states.clear()

    def add_batch(self, batch: Transitions, source: str) -> None:
        self.synchronize_policy()
        self._log.add_batch(batch, source)
        self.sync.period_count = 0
        if len(batch):
            self.sync.last_states[source] = tuple(batch.state[-1].tolist())
            self.sync.max_unseen_count = 0

    def synchronize_policy(self) -> None:
        """Learn the pending transitions, and let acting take them in."""
        sync = self.sync
        if sync.unseen_count:
            sync.unseen_count = sync.max_unseen_count = 0
            sync.changed_states.clear()
            self.pinned_policy = None
        self._log.learn_pending()

    def _pin_policy(self) -> None:
        """Keep the actions as they are when a read or the clock makes the log learn early."""
        sync = self.sync
        agent = self._agent
        # Only a planner on a table keeps acting while transitions that change its choices wait.
        is_lagging = not sync.has_local_updates and sync.unseen_count < sync.max_unseen_count
        if is_lagging and self._is_planner and not (self.pinned_policy or agent.is_frozen):
            has_table = not agent.learner.has_linear_policy(PlanType.BEHAVIOR)
            self.pinned_policy = self._view.get_policy() if has_table else None

    def _refresh_policy(self) -> None:
        self.synchronize_policy()
        sync = self.sync
        agent = self._agent
        planning = agent.planning
        if agent.is_frozen:
            planning.update_plan(PlanType.EVALUATION)
        elif planning.get_steps_until_due(PlanType.BEHAVIOR) <= 0:
            planning.update_plan(PlanType.BEHAVIOR)
            if (covariates := planning.propose_covariates()) is not None:
                agent.apply_notice(Notice(0, 0, [], covariates))
        sync.has_local_updates = agent.learner.has_local_updates()
        if agent.missing_rewards.is_active or not (self._is_planner or sync.has_local_updates):
            sync.max_unseen_count = 1
        else:
            until_plan = planning.get_steps_until_due(PlanType.BEHAVIOR)
            sync.max_unseen_count = int(min(until_plan, agent.get_steps_until_review()))
        if agent.outliers.quarantine or sync.outlier_states:
            held_states = (
                outlier.transitions.state.tolist() for outlier in agent.outliers.quarantine
            )
            sync.outlier_states = {tuple(row) for rows in held_states for row in rows}
