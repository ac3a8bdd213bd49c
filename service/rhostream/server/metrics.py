"""Prometheus metrics, read from the workers at scrape time."""

from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from rhostream.core.refusals import RefusalStatistics
from rhostream.errors import RefusalReason
from rhostream.reporting.health_issues import HealthIssue, HealthLevel, IssueKind, create_issue
from rhostream.reporting.status import Status
from rhostream.server.broker_drops import BrokerDropMonitor
from rhostream.server.supervisor import Supervisor
from rhostream.server.worker import Worker


class AgentMetric(NamedTuple):
    """A counter if `name` ends in _total, else a gauge. It is absent while `read` returns None."""

    name: str
    help: str
    read: Callable[[Status], float | Mapping[str, float | None] | None]
    label: str | None = None  # a second label; `read` then returns a value for each of its values


def _count_rejections(status: Status) -> dict[str, float]:
    """Return a count for every reason, also 0, so that rate() sees the first rejection."""
    counts = status.rejected_by_reason
    return {
        reason: counts.get(reason, 0)
        for reason in RefusalReason
        if reason != RefusalReason.UNKNOWN_AGENT
    }


AGENT_METRICS = [
    AgentMetric(
        "health",
        "0 if all is well with the agent, 1 for a warning, and 2 if it is failing.",
        lambda status: list(HealthLevel).index(status.health.level),
    ),
    AgentMetric("rho", "The learner's estimate of the average reward.", lambda status: status.rho),
    AgentMetric(
        "rho_low",
        "The low end of the 95% interval for the greedy policy's gain, where the data can tell.",
        lambda status: (status.rho_interval or [None])[0],
    ),
    AgentMetric(
        "rho_high",
        "The high end of the 95% interval for the greedy policy's gain.",
        lambda status: (status.rho_interval or [None])[-1],
    ),
    AgentMetric(
        "rho_per_episode",
        "1 if rho is the return of an episode, and 0 if it is the reward for a unit of time.",
        lambda status: status.rho_unit == "episode",
    ),
    AgentMetric("rho_settled", "1 once rho can be believed.", lambda status: status.rho_settled),
    AgentMetric(
        "task_split",
        "1 if well-visited states cannot reach those that rho describes.",
        lambda status: status.split,
    ),
    AgentMetric(
        "coverage_ratio",
        "The share of the visited states' actions that were tried at least 10 times.",
        lambda status: status.coverage,
    ),
    AgentMetric(
        "changes_detected_total",
        "Changes of the environment that reset the learner, across restarts.",
        lambda status: status.changes,
    ),
    AgentMetric(
        "diverged",
        "1 if the learner's values ran away, so that it was stopped with its last sound policy.",
        lambda status: status.diverged,
    ),
    AgentMetric(
        "reward_rate",
        "Reward observed over about the last 10,000 transitions, in rho's unit.",
        lambda status: status.reward_rate,
    ),
    AgentMetric(
        "cumulative_reward",
        "The sum of all rewards, across restarts.",
        lambda status: status.cumulative_reward,
    ),
    AgentMetric(
        "transitions_total",
        "Transitions stored and learned, across restarts.",
        lambda status: status.transitions,
    ),
    AgentMetric(
        "duplicates_total", "Transitions dropped as duplicates.", lambda status: status.duplicates
    ),
    AgentMetric(
        "missing_total",
        "Transitions that a source's seq skipped, across restarts.",
        lambda status: status.missing,
    ),
    AgentMetric(
        "out_of_range_total",
        "Readings outside their range, which went to the nearest bin or tile.",
        lambda status: status.out_of_range,
    ),
    AgentMetric(
        "outliers",
        "Outlier rewards, durations and readings, excluded from learning unless they recur.",
        lambda status: status.outliers,
    ),
    AgentMetric(
        "td_error",
        "The usual size of the TD error, in the unit of rewards.",
        lambda status: status.td_error,
    ),
    AgentMetric(
        "exploration_ratio",
        "The share of choices that explore, rather than take the greedy action.",
        lambda status: status.running.exploration,
    ),
    AgentMetric(
        "policy_changes_total",
        "Times that a state's greedy action changed, looked at about once a second.",
        lambda status: status.running.policy_changes,
    ),
    AgentMetric(
        "active_sources",
        "Sources heard from in the last 5 minutes, or within 2.5 times their usual gap.",
        lambda status: status.active_sources,
    ),
    AgentMetric(
        "last_transition_timestamp_seconds",
        "When the last transition was accepted.",
        lambda status: status.last_transition,
    ),
    AgentMetric(
        "unjoined_steps_total",
        "Devices' actions that were not learned from, because their reward came late or never.",
        lambda status: status.unjoined,
    ),
    AgentMetric(
        "unrewarded_total",
        "Actions of any source whose reward did not come in time, across restarts.",
        lambda status: status.unrewarded,
    ),
    AgentMetric(
        "learner_acting",
        "1 if the learner took the last step, 0 if the baseline did.",
        lambda status: status.acting == "learner",
    ),
    AgentMetric(
        "guard_slack",
        "What a guarded agent may still lose against the baseline, in the unit of rewards.",
        lambda status: status.guard_slack,
    ),
    AgentMetric(
        "learner_share_ratio",
        "The share of a guarded agent's stretches that go to the learner now.",
        lambda status: status.learner_share,
    ),
    AgentMetric(
        "advantage",
        "What the learner earns above the baseline, in rho's unit; in shadow mode, an estimate.",
        lambda status: status.advantage,
    ),
    AgentMetric(
        "advantage_low",
        "The low end of the measured advantage's 95% interval, which may be looked at any time.",
        lambda status: (status.advantage_interval or [None])[0],
    ),
    AgentMetric(
        "advantage_high",
        "The high end of the measured advantage's 95% interval.",
        lambda status: (status.advantage_interval or [None])[-1],
    ),
    AgentMetric(
        "advantage_verdict",
        "1 for the verdict in words on the learner against the baseline.",
        lambda status: {status.advantage_verdict: 1} if status.advantage_verdict else None,
        "verdict",
    ),
    AgentMetric(
        "cumulative_advantage",
        "The total gained or lost against the baseline so far, in the unit of rewards.",
        lambda status: status.cumulative_advantage,
    ),
    AgentMetric(
        "handed_back",
        "1 while the switch has handed control back.",
        lambda status: status.handed_back,
    ),
    AgentMetric(
        "skipped_steps_total",
        "Steps of a bound agent that were not learned, across restarts.",
        lambda status: status.skipped,
    ),
    AgentMetric(
        "input_usable",
        "1 while the input has a value that is valid and not stale.",
        lambda status: {sensor["name"]: sensor["problem"] is None for sensor in status.inputs},
        "input",
    ),
    AgentMetric(
        "input_age_seconds",
        "Since the input was last heard.",
        lambda status: {sensor["name"]: sensor["age"] for sensor in status.inputs},
        "input",
    ),
    AgentMetric(
        "field_out_of_range_total",
        "Readings outside their range, by field.",
        lambda status: status.out_of_range_by_field,
        "field",
    ),
    AgentMetric(
        "history_transitions", "Transitions that the history holds.", lambda status: status.history
    ),
    AgentMetric(
        "relearning_ratio",
        "While the agent relearns its history for new settings, the share that is done.",
        lambda status: status.running.relearning,
    ),
    AgentMetric(
        "intake_messages",
        "Messages received and not yet checked.",
        lambda status: status.running.waiting_messages,
    ),
    AgentMetric(
        "broker_connected",
        "1 while the agent is connected and subscribed.",
        lambda status: not status.running.problems.broker,
    ),
    AgentMetric(
        "store_failing",
        "1 while the agent's writes fail or hang, so that nothing is acknowledged.",
        lambda status: bool(status.running.problems.store),
    ),
    AgentMetric("set_aside", "1 while the agent cannot run; /readyz says why.", lambda status: 0),
    AgentMetric("rejected_total", "Messages refused.", _count_rejections, "reason"),
    AgentMetric(
        "action_ratio",
        "Each action's share of about the last 10,000 transitions.",
        lambda status: status.action_shares,
        "action",
    ),
    AgentMetric("mode", "1 for the agent's mode.", lambda status: {status.mode: 1}, "mode"),
    AgentMetric(
        "actor_reward_rate",
        "The reward rates of the learner and the baseline under recent conditions.",
        lambda status: status.earnings,
        "actor",
    ),
]


class Sample(NamedTuple):
    metric: str
    labels: list[str]
    value: float


def _collect_agent_samples(worker: Worker) -> list[Sample]:
    samples = []
    status = worker.get_status()
    for metric in AGENT_METRICS:
        result = metric.read(status)
        for key, value in result.items() if isinstance(result, Mapping) else [(None, result)]:
            if value is not None:
                labels = [worker.name] if key is None else [worker.name, key]
                samples.append(Sample(metric.name, labels, float(value)))
    return samples + _build_issue_samples(worker.name, status.health.troubles)


def _build_issue_samples(agent: str, issues: list[HealthIssue]) -> list[Sample]:
    """Return a sample for each kind of issue, without its text, which may hold user input."""
    remedies = {issue.kind: issue.remedy for issue in issues}
    return [Sample("trouble", [agent, kind, remedy], 1) for kind, remedy in remedies.items()]


def _build_failure_samples(agent: str, kind: IssueKind) -> list[Sample]:
    """Return the samples of an agent without a worker. `kind` is also the name of a gauge."""
    return [
        Sample(kind, [agent], 1),
        Sample("health", [agent], list(HealthLevel).index(HealthLevel.FAILING)),
        *_build_issue_samples(agent, [create_issue(kind, "")]),
    ]


class AgentMetrics(Collector):
    def __init__(
        self,
        supervisor: Supervisor,
        unknown_agent_rejections: RefusalStatistics,
        drops: BrokerDropMonitor,
        get_service_issues: Callable[[], list[HealthIssue]],
    ) -> None:
        self._supervisor = supervisor
        self._unknown_agent_rejections = unknown_agent_rejections
        self._drops = drops
        self._get_service_issues = get_service_issues

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {
            "trouble": GaugeMetricFamily(
                "rhostream_trouble",
                "1 for each current health issue, with its remedy.",
                labels=["agent", "kind", "remedy"],
            )
        }
        for metric in AGENT_METRICS:
            family_type = (
                CounterMetricFamily if metric.name.endswith("_total") else GaugeMetricFamily
            )
            labels = ["agent", metric.label] if metric.label else ["agent"]
            families[metric.name] = family_type(
                f"rhostream_{metric.name}", metric.help, labels=labels
            )
        for samples in [
            *self._supervisor.read_workers(_collect_agent_samples),
            self._collect_service_samples(),
        ]:
            for sample in samples:
                families[sample.metric].add_metric(sample.labels, sample.value)
        yield from families.values()
        drop_counter = CounterMetricFamily(
            "rhostream_broker_dropped_total",
            "Messages that Mosquitto says it has dropped since it started, for any client.",
        )
        if self._drops.count is not None:
            drop_counter.add_metric([], self._drops.count)
        yield drop_counter

    def _collect_service_samples(self) -> list[Sample]:
        samples = []
        if self._supervisor.store_problem:  # then no other instance owns these agents either
            for agent in self._supervisor.unowned_agents:
                samples += _build_failure_samples(agent, IssueKind.STORE_FAILING)
        for agent in self._supervisor.set_aside:
            samples += _build_failure_samples(agent, IssueKind.SET_ASIDE)
        # The agents themselves report a failing store and a lost broker.
        issues = [
            issue for issue in self._get_service_issues() if issue.level != HealthLevel.FAILING
        ]
        rejected_count = self._unknown_agent_rejections.counts.total()
        return [
            *samples,
            *_build_issue_samples("", issues),
            Sample("rejected_total", ["", RefusalReason.UNKNOWN_AGENT], rejected_count),
        ]


class ServiceMetrics:
    """The process-wide metrics, in a separate registry so that services can share a process."""

    def __init__(self, get_store_bytes: Callable[[], int]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        build_info = Gauge(
            "rhostream_build_info", "The running version.", ["version"], registry=registry
        )
        build_info.labels(version("rhostream")).set(1)
        store_bytes = Gauge("rhostream_store_bytes", "The store's size on disk.", registry=registry)
        store_bytes.set_function(get_store_bytes)
        self.commit_seconds = Histogram(
            "rhostream_commit_seconds",
            "Time from submitting a batch of transitions to the store until it is on disk.",
            buckets=[0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5],
            registry=registry,
        )
