"""Computing and adopting an agent's plans. A no-op for a learner that does not plan."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from rhostream_agents.learner import Learner, PlanningLearner, PlanType
from rhostream_agents.schemas import Schema
lazy from rhostream_agents.agent import Agent


class StoredPlanning(Schema):
    """The state derived from behavior plans, which replaying the log cannot restore."""

    has_acting_plan: bool
    exogenous: list[list[int]]
    learner: Any  # from `PlanningLearner.get_acting_state`


class PlanManager:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._exogenous: deque[set[int]] = deque(maxlen=2)  # by the last two behavior plans

    def get_steps_until_due(self, plan_type: PlanType) -> float:
        learner = self._agent.learner
        if not isinstance(learner, PlanningLearner):
            return math.inf
        return learner.get_steps_until_due(plan_type)

    def create_job(self, plan_type: PlanType) -> Callable[[], Callable[[], None]] | None:
        """Return a job for any thread. Its result adopts the plan, in the thread that learns."""
        learner = self._agent.learner
        job = learner.create_job(plan_type) if isinstance(learner, PlanningLearner) else None
        if job is None:
            return None
        return lambda: partial(self.adopt_plan, learner, plan_type, job())

    def update_plan(self, plan_type: PlanType) -> None:
        """Make and adopt a plan in this thread, unless the present one is up to date."""
        if job := self.create_job(plan_type):
            job()()

    def make_detached_plan(self, plan_type: PlanType) -> Any:
        """Return a plan that the agent does not adopt; None if the learner needs no new one."""
        learner = self._agent.learner
        job = learner.create_job(plan_type) if isinstance(learner, PlanningLearner) else None
        return job() if job else None

    def adopt_plan(self, learner: Learner, plan_type: PlanType, plan: Any) -> None:
        """Adopt `plan`, unless `learner`, for which it was made, has been replaced since."""
        agent = self._agent
        if learner is agent.learner and isinstance(learner, PlanningLearner):
            learner.adopt_plan(plan_type, plan)
            agent.plans[plan_type] = plan
            agent.revision += 1
            if plan_type == PlanType.BEHAVIOR:
                self._exogenous.append(learner.get_exogenous_fields(plan))

    def propose_covariates(self) -> list[int] | None:
        """Return new covariates for the guard, if the last two plans agree on a change.

        Plans are not in the log, so the caller must log these before it applies them.
        """
        guard = self._agent.guard
        if not guard.has_baseline or len(self._exogenous) < 2:
            return None
        older, newer = self._exogenous
        current = set(guard.experiment.pending_covariate_fields)
        proposed = older & newer | current & (older | newer)
        return None if proposed == current else sorted(proposed)

    def get_state(self) -> StoredPlanning:
        learner = self._agent.learner
        return StoredPlanning(
            has_acting_plan=PlanType.BEHAVIOR in self._agent.plans,
            exogenous=[sorted(fields) for fields in self._exogenous],
            learner=learner.get_acting_state() if isinstance(learner, PlanningLearner) else None,
        )

    def load_state(self, stored: StoredPlanning) -> None:
        """Restore `stored`. `Agent.load_state` must have been called first."""
        self._exogenous = deque(map(set, stored.exogenous), maxlen=2)
        if isinstance(self._agent.learner, PlanningLearner):
            self._agent.learner.load_acting_state(stored.learner)
