"""Health issues: their kinds, severity levels and remedies."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class HealthLevel(StrEnum):
    """Severity, in increasing order."""

    OK = "ok"
    WARNING = "warning"
    FAILING = "failing"


class IssueKind(StrEnum):
    SET_ASIDE = "set_aside"
    STORE_FAILING = "store_failing"
    BROKER_LOST = "broker_lost"
    DIVERGED = "diverged"
    CANNOT_RELEARN = "cannot_relearn"
    REFUSING = "refusing"
    MISSING = "missing"
    BAD_INPUT = "bad_input"
    SKIPPING = "skipping"
    STALLED = "stalled"
    LEARNER_WORSE = "learner_worse"
    EARNING_LESS = "earning_less"
    SETTINGS_REFUSED = "settings_refused"
    UNKNOWN_AGENT = "unknown_agent"
    BROKER_DROPPING = "broker_dropping"


FAILING_KINDS = {
    IssueKind.SET_ASIDE,
    IssueKind.STORE_FAILING,
    IssueKind.BROKER_LOST,
    IssueKind.DIVERGED,
}
REMEDIES = {
    IssueKind.SET_ASIDE: "Fix the cause, and send the service SIGHUP.",
    IssueKind.STORE_FAILING: "Free or mend the disk or the database. It then resumes by itself.",
    IssueKind.BROKER_LOST: "Check that the broker runs and accepts the service, which retries.",
    IssueKind.DIVERGED: "Lower its step sizes, and send the service SIGHUP.",
    IssueKind.CANNOT_RELEARN: "Fix the settings, and send the service SIGHUP.",
    IssueKind.REFUSING: "Mend what the source sends, or the agent's settings.",
    IssueKind.MISSING: (
        "Raise the broker's queue or the SDK's buffer, and check that seq increments by 1."
    ),
    IssueKind.BAD_INPUT: "Check the sensor. To see what its topic carries, run rhostream check.",
    IssueKind.SKIPPING: "To see the values of the inputs and formulas, run rhostream check.",
    IssueKind.STALLED: "Check that its sources run, and that they reach this broker.",
    IssueKind.LEARNER_WORSE: (
        "The guard limits the loss, and a new learner often recovers. If it does not, add "
        "the readings or the cost formula that it lacks, or hand control back."
    ),
    IssueKind.EARNING_LESS: (
        "If rho fell too, the system has changed. If not, check that its sources use the policy."
    ),
    IssueKind.SETTINGS_REFUSED: "Fix the settings or undo the change, and send the service SIGHUP.",
    IssueKind.UNKNOWN_AGENT: (
        "Correct the name in the source's topic, or add the agent to the settings."
    ),
    IssueKind.BROKER_DROPPING: "Raise the broker's max_queued_messages. Its log names the client.",
}


@dataclass(frozen=True)
class HealthIssue:
    kind: IssueKind
    level: HealthLevel
    text: str
    remedy: str


def create_issue(kind: IssueKind, text: str, is_failing: bool = False) -> HealthIssue:
    level = HealthLevel.FAILING if is_failing or kind in FAILING_KINDS else HealthLevel.WARNING
    return HealthIssue(kind, level, text, REMEDIES[kind])


@dataclass(frozen=True)
class Health:
    """The field names, and those of `HealthIssue`, are keys in the HTTP API."""

    level: HealthLevel
    state: str  # a label of a few words
    troubles: list[HealthIssue]  # the most severe first


def summarize_health(issues: list[HealthIssue], healthy_state: str = "ok") -> Health:
    if not issues:
        return Health(HealthLevel.OK, healthy_state, [])
    issues = sorted(issues, key=lambda issue: issue.level != HealthLevel.FAILING)
    return Health(issues[0].level, issues[0].kind.replace("_", " "), issues)


class WorkerFaults(NamedTuple):
    """The error messages of an agent's worker, which `AgentState` does not record."""

    store: str | None = None
    broker: str | None = None
    settings: str | None = None

    def get_issues(self) -> list[HealthIssue]:
        kinds = IssueKind.STORE_FAILING, IssueKind.BROKER_LOST, IssueKind.CANNOT_RELEARN
        return [create_issue(kind, text) for kind, text in zip(kinds, self, strict=True) if text]
