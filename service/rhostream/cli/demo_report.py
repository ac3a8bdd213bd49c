"""The demo's closing tables."""

from collections.abc import Set
from typing import Any

from rich.columns import Columns
from rich.table import Table
from rich.text import Text

from rhostream.cli.output import console, format_number, make_table
from rhostream.server.display_grid import compute_grid
from rhostream.simulation.demo import Demo
from rhostream.spaces.spaces import Spaces
from rhostream_agents.policies.distributions import get_greedy_actions
from rhostream_agents.transitions import Array
from rhostream_envs.errors import EnvError
from rhostream_envs.model import MAX_QUICK_SOLVE_PAIRS, model_of
from rhostream_envs.solver import compute_gain, solve

MAX_PRINTED_STATES = 130
UNSURE_MARK = "?"
LEGEND = (
    f"{UNSURE_MARK} marks an action that was seldom tried there, "
    "or is too close to another to tell."
)
ACTION_STYLES = ("dim", "bold green", "bold cyan", "bold magenta")


def print_report(demo: Demo) -> None:
    workers = list(demo.workers.values())
    env = next(iter(demo.simulations.values())).env
    try:
        model = model_of(env, MAX_QUICK_SOLVE_PAIRS)
        solution = solve(model)
    except EnvError:
        solution = None
    statuses = [worker.get_status() for worker in workers]
    policies = [
        get_greedy_actions(worker.state.policy_view.get_preferences()) for worker in workers
    ]
    summary = make_table("", *(status.algorithm for status in statuses))
    summary.add_row("steps", *(f"{status.transitions:,}" for status in statuses))
    summary.add_row(
        "learned rho", *(format_number(status.rho) for status in statuses), style="bold"
    )
    intervals = [
        " to ".join(map(format_number, status.rho_interval or [None])) for status in statuses
    ]
    summary.add_row("95% interval", *intervals)
    summary.add_row("settled", *("yes" if status.rho_settled else "not yet" for status in statuses))
    if solution:
        summary.add_row("exact optimum", *[f"{solution.optimum:.6f}"] * len(workers))
        gains = [compute_gain(model, policy) for policy in policies]
        summary.add_row("exact gain of the learned policy", *map(format_number, gains))
    reward_rates = [format_number(status.reward_rate) for status in statuses]
    summary.add_row("earned of late, exploration included", *reward_rates)
    console.print(summary)
    spaces = workers[0].state.settings.spaces
    if len(spaces.fields) <= 2 and len(policies[0]) <= MAX_PRINTED_STATES:
        payments = getattr(env.unwrapped, "payments", None)
        display_grid = compute_grid(workers[0].state)
        unsure_rows = set(display_grid.unsure_rows.tolist() if display_grid else ())
        policy_tables = [
            _build_policy_table(
                f"Learned by {statuses[0].algorithm}", spaces, policies[0], payments, unsure_rows
            )
        ]
        if solution:
            policy_tables.append(
                _build_policy_table("The best policy", spaces, solution.policy, payments)
            )
        console.print(Columns(policy_tables))
        if unsure_rows:
            console.print(LEGEND)


def _build_policy_table(
    title: str, spaces: Spaces, policy: Array, payments: Any, unsure_rows: Set[int] = frozenset()
) -> Table:
    row_field, *column_fields = spaces.problem.fields
    headings = [
        f"{field.name} {spaces.get_field_label(field, index)}"
        for field in column_fields
        for index in range(field.size)
    ]
    if payments:
        headings = [f"pays {payment:g}" for payment in payments]
    policy_table = make_table(row_field.name, *(headings or ["action"]), title=title)
    policy_table.padding = (0, 1, 0, 0)
    for row_index, actions in enumerate(policy.reshape(row_field.size, -1).tolist()):
        cells = [
            Text(
                "-"
                if action < 0
                else f"{spaces.actions.get_label(action)}{UNSURE_MARK * (state in unsure_rows)}",
                ACTION_STYLES[max(action, 0) % len(ACTION_STYLES)],
            )
            for state, action in enumerate(actions, row_index * len(actions))
        ]
        policy_table.add_row(str(spaces.get_field_label(row_field, row_index)), *cells)
    return policy_table
