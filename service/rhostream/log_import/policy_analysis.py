"""Offline evaluation of a log: the logged and the greedy policy, on a model fitted to the log."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rhostream.spaces.spaces import Spaces
from rhostream_agents.features.discretization import fit_ranges
from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.learner import Estimate, PlanType
from rhostream_agents.model_based.config import DEFAULT_CONFIG
from rhostream_agents.model_based.evaluation.gain import PolicyEvaluation
from rhostream_agents.model_based.evaluation.tabular import TabularEvaluator
from rhostream_agents.model_based.learner import ModelBased, ModelSettings
from rhostream_agents.model_based.models.transition_counts import TransitionCounter
from rhostream_agents.model_based.state import Objective
from rhostream_agents.policies.distributions import get_greedy_actions
from rhostream_agents.policy_view import NOTE_UNCERTAIN, find_demoted_rows
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Array, Transitions
from rhostream_agents.uncertainty import MIN_VISITS

MAX_LISTED_ITEMS = 4


@dataclass(frozen=True)
class LogEvaluation:
    grid: Spaces  # with bins for every reading
    sample_mean: float
    logged: PolicyEvaluation
    learned: Estimate
    policy: Array
    values: Array
    notes: dict[int, str]
    coverage_warnings: list[str]


def evaluate_log(log: Transitions, declared: Spaces) -> LogEvaluation:
    problem = declared.problem.replace_ranges(fit_ranges(declared.problem.fields, log.state))
    spaces = Spaces(
        {"state": declared.describe_grid(problem), "actions": declared.actions.to_settings()}
    )
    learner = ModelBased(problem, ModelSettings(detect_changes=False, objective=Objective.RATE))
    learner.learn(log)
    if job := learner.create_job(PlanType.EVALUATION):
        learner.adopt_plan(PlanType.EVALUATION, job())
    estimate = learner.estimate()
    values, preferences = learner.values()
    visits = np.zeros(problem.shape, int)
    np.add.at(visits, (problem.features.encode(log.state)[:, 0], log.action), 1)
    policy = get_greedy_actions(preferences)
    warnings = [*_describe_untried(visits, spaces), *_describe_undersampled(visits, policy, spaces)]
    if estimate.split:
        warnings.append("Some states cannot reach the others, so no one figure holds for all.")
    return LogEvaluation(
        grid=spaces,
        sample_mean=float(log.reward.sum() / log.duration.sum()),
        logged=_evaluate_logged_policy(log, problem.fields),
        learned=estimate,
        policy=policy,
        values=values,
        notes=dict.fromkeys(find_demoted_rows(values, preferences), NOTE_UNCERTAIN),
        coverage_warnings=warnings,
    )


def _evaluate_logged_policy(log: Transitions, fields: tuple[Field, ...]) -> PolicyEvaluation:
    """Merge all actions into one, so that the only policy does what the log did."""
    problem = Problem(fields, 1)
    counter = TransitionCounter.from_problem(problem, DEFAULT_CONFIG.drift)
    block = counter.encode_block(
        replace(log, action=0 * log.action), *problem.encode_transitions(log)
    )
    counter.counts.add_steps(block, detect_changes=False, config=DEFAULT_CONFIG.drift)
    return TabularEvaluator(
        counter.build_model(problem, horizon=None), DEFAULT_CONFIG
    ).evaluate_plan()


def _describe_untried(visits: Array, spaces: Spaces) -> Iterator[str]:
    fields = spaces.problem.fields
    shape = [field.size for field in fields]
    is_visited = np.asarray(visits.any(axis=1))
    if not is_visited.all():
        yield f"{(~is_visited).sum():,} of the {len(is_visited):,} states never occur."
    for action, action_visits in enumerate(visits.T):
        label = spaces.actions.get_label(action)
        if not action_visits.any():
            yield f"{label!r} was never tried."
        elif untried_count := (is_visited & (action_visits == 0)).sum():
            ranges = []
            for axis, field in enumerate(fields):
                others = tuple(n for n in range(len(shape)) if n != axis)
                occurs, is_tried = (
                    x.reshape(shape).any(others) for x in (is_visited, action_visits)
                )
                texts = _format_ranges(spaces, field, np.asarray(occurs & ~is_tried))
                ranges += [f"{field.name} {text}" for text in texts]
            where = f": never with {_format_list(ranges)}" if ranges else ""
            yield f"{label!r} was never tried in {untried_count:,} of the states that occur{where}."


def _describe_undersampled(visits: Array, policy: Array, spaces: Spaces) -> Iterator[str]:
    counts = np.where(policy >= 0, visits[np.arange(len(policy)), policy], MIN_VISITS)
    if rows := np.flatnonzero(counts < MIN_VISITS).tolist():
        cases = [
            f"{spaces.actions.get_label(int(policy[row]))!r} at "
            + " ".join(f"{name} {label}" for name, label in spaces.get_row_labels(row).items())
            + f" on {counts[row]}"
            for row in rows
        ]
        yield f"Some advice rests on fewer than {MIN_VISITS} tries: {_format_list(cases)}."


def _format_ranges(spaces: Spaces, field: Field, is_selected: Array) -> Iterator[str]:
    if field.kind == FieldKind.LABELS:
        yield from (
            repr(spaces.get_field_label(field, n)) for n in np.flatnonzero(is_selected).tolist()
        )
        return
    boundaries = np.flatnonzero(np.diff(is_selected, prepend=False, append=False))
    for start, end in boundaries.reshape(-1, 2).tolist():
        if field.is_discrete:
            suffix = f" to {spaces.get_field_label(field, end - 1)}" if end - start > 1 else ""
            yield f"{spaces.get_field_label(field, start)}{suffix}"
        else:
            low, high = (f"{field.edges[edge]:,.10g}" for edge in (start, end))
            suffix = f" to {high}" if end < field.size else ""
            yield f"below {high}" if start == 0 else f"from {low}{suffix}"


def _format_list(texts: list[str]) -> str:
    excess = len(texts) - MAX_LISTED_ITEMS
    return "; ".join(texts[:MAX_LISTED_ITEMS]) + (f"; and {excess:,} more" if excess > 0 else "")
