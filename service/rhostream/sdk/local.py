"""An agent in the caller's own process."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rhostream.core.decisions import RewardTimeoutConfig
from rhostream.core.state import AgentState
from rhostream.errors import Refusal, RefusalReason, format_value
from rhostream.protocol.arrays import make_batch
from rhostream.protocol.topics import derive_agent_name, validate_agent_name
from rhostream.protocol.transitions import OPTIONAL_KEYS, read_position, validate_keys
from rhostream.sdk.acting import ActingAgent
from rhostream.sdk.local_log import LocalLog
from rhostream.sdk.local_policy import LocalPolicy
from rhostream.sdk.local_state import LocalState
from rhostream.sdk.vectors import get_copy_source
from rhostream.settings.agents import parse_agent_settings
from rhostream.spaces.spaces import Spaces
from rhostream.storage import agent_files
from rhostream_agents.learner import Estimate, PlanType
from rhostream_agents.policies.distributions import Distribution, get_greedy_actions
from rhostream_agents.policies.serialization import decode_policy, encode_policy
from rhostream_agents.policy_view import describe_estimate, get_rho_unit
from rhostream_agents.safety.action_selection import ArmAssigner, Lease, Mode
from rhostream_agents.safety.advantage import Advantage
from rhostream_agents.schemas import validate_schema
from rhostream_agents.transitions import Array, State, Transition

_KEYWORDS = OPTIONAL_KEYS | {"run", "seq"}
_DECIDE_KEYWORDS = {"reward_timeout", "default_reward", "clock"}
MAX_PENDING_DECISIONS = 1_000_000
LEASE_LIFETIME = 8  # actions; counting those, and not seconds, makes a seeded agent repeatable


class LocalAgent(ActingAgent):
    """It learns exactly what the service would learn from the same transitions.

    Any thread may use it, since a decision's reward may come from any.
    """

    def __init__(
        self,
        state: AgentState,
        entries: Iterable[bytes] = (),
        reward_timeout: float | None = None,
        default_reward: float | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._state = state
        self._agent = state.agent
        self._log = LocalLog(state, entries)
        self._policy = LocalPolicy(state, self._log)
        self._lease = Lease()
        self._lease_lifetime = 0
        timeouts = RewardTimeoutConfig(reward_timeout, default_reward, clock, MAX_PENDING_DECISIONS)
        self._start_acting(threading.RLock(), timeouts, self._agent.rng)

    def act(self, state: Any, allowed: Any = None, baseline: Any = None, source: str = "") -> Any:
        """Return the action to take in `state`. `baseline` is what your own rule would do.

        Give `source` as to `observe`, so that the guard can divide a fleet.
        """
        source = source if type(source) is str else _read_source(source)
        return self._act_for_source(state, allowed, baseline, source)

    def observe(
        self,
        state: Any,
        action: Any,
        reward: Any,
        next_state: Any,
        source: str = "",
        **optional: Any,
    ) -> None:
        """Learn from a transition. Give `source` where several streams are interleaved."""
        source = source if type(source) is str else _read_source(source)
        position = None
        if optional:
            validate_keys(optional, _KEYWORDS)
            position = read_position(optional)
        with self._lock:
            row = self._build_observed(state, action, reward, next_state, optional, source)
            self._policy.add_row(row, source, position)

    def observe_many(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        source: str = "",
        **optional: Any,
    ) -> None:
        """Learn from consecutive transitions, given as arrays or lists."""
        source = _read_source(source)
        batch = make_batch(self.spaces, states, actions, rewards, next_states, optional)
        with self._lock:
            self._attribute_batch(batch, source)
            self._policy.add_batch(batch, source)

    def observe_vector(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        autoreset: bool = True,
    ) -> None:
        """Learn one step of a vector environment, except from copies that only reset."""
        columns = states, actions, rewards, next_states, terminated, truncated
        with self._lock:
            for step in self._read_vector_steps(columns, info, autoreset):
                self.observe(
                    *step.transition, source=get_copy_source(step.copy_index), **step.optional
                )

    def greedy(self, state: Any, allowed: Any = None) -> Any:
        """Return the best action in `state`, or None if none was tried there."""
        spaces = self.spaces
        with self._read_current():
            raw_state = spaces.encode_state(state)
            actions = spaces.rules.restrict_actions(raw_state, spaces.encode_allowed(allowed))
            action = self._state.policy_view.get_greedy_action(raw_state, actions)
        return None if action is None else spaces.actions.get_label(action)

    def greedy_actions(self) -> Array:
        """Return the index of the best action in each row of `values`; -1 where none was tried."""
        with self._read_current():
            return get_greedy_actions(self._state.policy_view.get_preferences())

    def save(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        """Write all that it has learned, and its history. `load_agent` or a service can go on.

        `name` is the agent that a service restores it as; by default, the file's own name.
        """
        path = Path(path)
        name = derive_agent_name(path.stem) if name is None else validate_agent_name(name)
        with self._lock:
            self._log.close_entry()
            agent_files.write_agent(
                path, name, self._state, self._log.entries, self._get_local_state()
            )

    def _get_local_state(self) -> LocalState:
        pinned_policy = self._policy.pinned_policy
        return LocalState(
            planning=self._agent.planning.get_state(),
            sync=self._policy.sync,
            pinned_policy=encode_policy(pinned_policy) if pinned_policy else None,
            # Without a seed, processes that load the same file must not explore in lockstep.
            rng=None if self._agent.config.seed is None else self._rng.getstate(),
            assigners={source: item.get_state() for source, item in self._assigners.items()},
            lease=self._lease,
            lease_lifetime=self._lease_lifetime,
            unaccounted_count=self._unaccounted_count,
            pending=self._pending.get_state(),
            resetting_copies=self._autoreset.resetting_copies,
        )

    def _load_local_state(self, stored: LocalState) -> None:
        self._agent.planning.load_state(stored.planning)
        self._policy.sync = stored.sync
        if stored.pinned_policy:
            row_count = self._agent.problem.features.row_count
            self._policy.pinned_policy = decode_policy(stored.pinned_policy, row_count)
        if stored.rng is not None:
            self._rng.setstate(stored.rng)
        self._assigners.update(
            {source: ArmAssigner(item) for source, item in stored.assigners.items()}
        )
        self._lease = stored.lease
        self._lease_lifetime = stored.lease_lifetime
        self._unaccounted_count = stored.unaccounted_count
        self._pending.load_state(stored.pending)
        self._autoreset.resetting_copies = stored.resetting_copies

    @contextmanager
    def _read_current(self, needs_plan: bool = True) -> Iterator[None]:
        """Hold the lock, with every transition learned and, if `needs_plan`, evaluated."""
        with self._lock:
            self._log.learn_pending()
            if needs_plan:
                self._agent.planning.update_plan(PlanType.EVALUATION)
            yield

    def _report_step(self, build: Callable[[], Transition]) -> None:
        self._policy.add_row(build(), "", None)

    @property
    def _configured_mode(self) -> Mode | None:
        return self._agent.config.mode

    def _get_remaining_lease(self) -> Lease:
        self._lease_lifetime -= 1
        if self._lease_lifetime < 0 or 0 < self._lease.steps <= self._unaccounted_count:
            self._policy.synchronize_policy()
            self._lease = self._agent.guard.lease
            self._lease_lifetime = LEASE_LIFETIME
            self._unaccounted_count = self._unobserved_count
        return Lease(self._lease.steps - self._unaccounted_count, self._lease.share)

    def _get_distribution(self, state: State) -> Distribution:
        return self._policy.get_distribution(state)

    def _get_estimate(self) -> Estimate:
        with self._read_current():
            return self._state.policy_view.get_estimate()

    @property
    def spaces(self) -> Spaces:
        return self._state.settings.spaces

    @property
    def rho(self) -> float | None:
        return self._get_estimate().rho

    @property
    def rho_unit(self) -> str:
        """The unit of rho: reward per "step", per unit of "time", or per "episode"."""
        return get_rho_unit(self._get_estimate(), self._agent.statistics)

    @property
    def verdict(self) -> str:
        """A sentence on how far rho can be trusted."""
        return describe_estimate(self._get_estimate())

    def _get_advantage(self) -> Advantage:
        with self._read_current(needs_plan=self._agent.config.mode == Mode.SHADOW):
            return self._state.policy_view.get_advantage()

    @property
    def advantage(self) -> float | None:
        """What the learner earns above the baseline, in rho's unit."""
        return self._get_advantage().value

    @property
    def advantage_interval(self) -> tuple[float, float] | None:
        return self._get_advantage().interval

    @property
    def advantage_verdict(self) -> str | None:
        return self._get_advantage().verdict

    @property
    def cumulative_advantage(self) -> float | None:
        """The total that was gained or lost against the baseline so far."""
        return self._get_advantage().cumulative

    @property
    def outliers(self) -> int:
        """The number of outlying rewards, durations and readings that were not learned."""
        with self._read_current(needs_plan=False):
            return self._agent.outliers.outlier_count

    @property
    def rho_iterate(self) -> float | None:
        return self._get_estimate().rho_iterate

    @property
    def rho_interval(self) -> tuple[float, float] | None:
        return self._get_estimate().interval

    @property
    def rho_settled(self) -> bool | None:
        return self._get_estimate().settled

    @property
    def values(self) -> Array:
        with self._read_current():
            return self._agent.learner.values().values

    @property
    def diverged(self) -> bool:
        with self._read_current(needs_plan=False):
            return self._agent.has_diverged

    @property
    def transitions(self) -> int:
        with self._read_current(needs_plan=False):
            return self._agent.statistics.transition_count

    @property
    def unrewarded(self) -> int:
        """The number of actions whose reward did not come in time."""
        with self._read_current(needs_plan=False):
            return self._agent.missing_rewards.total_missing

    @property
    def reward_rate(self) -> float | None:
        with self._read_current(needs_plan=False):
            return self._state.policy_view.get_reward_rate()


def _read_source(source: Any) -> str:
    """Refuse a `source` that is really `done` or `info`, which other libraries take there."""
    value = source.tolist() if hasattr(source, "tolist") else source
    is_flag = isinstance(value, bool) or (isinstance(value, float) and value in (0, 1))
    is_flags = isinstance(value, tuple) and all(isinstance(x, bool | np.bool_) for x in value)
    if is_flag or is_flags or isinstance(value, list | dict):
        raise Refusal(
            RefusalReason.BAD_VALUE,
            f"source: {format_value(value)} is not a source name. To end an episode, write "
            "terminated=done in observe, or truncated=done if a time limit ended it",
        )
    return str(source)


def make_agent(algorithm: str | None = None, **settings: Any) -> LocalAgent:
    """Create an agent without a broker. It takes settings, and the keywords for `decide`."""
    decide_options = {key: settings.pop(key) for key in settings.keys() & _DECIDE_KEYWORDS}
    table = settings if algorithm is None else {"algorithm": algorithm, **settings}
    return LocalAgent(AgentState(parse_agent_settings("local", table)), **decide_options)


def load_agent(path: str | os.PathLike[str], **decide_options: Any) -> LocalAgent:
    """Load a file of `save` or `rhostream snapshot save`. It takes the keywords for `decide`."""
    with agent_files.open_agent_file(Path(path)) as backup:
        state = backup.state
        entries = (row.data for row in backup.entries)
        if state.agent.local_state is None:
            return LocalAgent(state, entries, **decide_options)
        stored, state.agent.local_state = validate_schema(state.agent.local_state, LocalState), None
        if not stored.planning.has_acting_plan:  # `save` added one, for a service to start from
            snapshot = state.create_snapshot()
            snapshot.agent.plans.pop(PlanType.BEHAVIOR, None)
            state = AgentState(state.settings, snapshot)
        agent = LocalAgent(state, entries, **decide_options)
        agent._load_local_state(stored)
        return agent
