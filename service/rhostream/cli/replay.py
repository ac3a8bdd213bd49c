"""`rhostream replay`."""

import codecs
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from rich.progress import Progress
from typer import Argument, Option

from rhostream.cli import options
from rhostream.cli.options import make_option
from rhostream.cli.output import format_number, format_out_of_range, make_progress_bar
from rhostream.cli.policy_table import print_policy
from rhostream.cli.tables import Format
from rhostream.errors import RhostreamError
from rhostream.log_import.table import LogLayout
from rhostream.log_import.time_parsing import SECONDS_PER_UNIT, SPREADSHEET_UNIT, TimeNotation
from rhostream.mqtt.broker import find_broker
lazy from rhostream.log_import.log_reader import read_log
lazy from rhostream.log_import.policy_analysis import LogEvaluation, evaluate_log
lazy from rhostream.log_import.upload import upload_log
lazy from rhostream.settings.binding import parse_duration, validate_time_zone
lazy from rhostream.settings.files import read_settings
lazy from rhostream_agents.model_based.evaluation.validation import FAILURE_CAUSES

SECONDS_PER_PERIOD = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
TIME_UNITS = [*SECONDS_PER_UNIT, SPREADSHEET_UNIT]
MAX_PRINTED_STATES = 60


def _make_column_option(description: str) -> object:
    return Option(metavar="COL", help=description)


def replay_log(
    log: Annotated[Path, Argument(help="A CSV, JSON or Parquet file; it may be compressed.")],
    config: Annotated[Path, make_option("config", "The settings file.", "FILE")],
    agent: Annotated[str, make_option("agent", "Whose states and actions the log has.", "NAME")],
    action: Annotated[str | None, _make_column_option("The action taken.")] = None,
    reward: Annotated[str | None, _make_column_option("What it earned.")] = None,
    cost: Annotated[str | None, _make_column_option("Or what it cost.")] = None,
    by: Annotated[
        str | None, _make_column_option("The unit, such as a machine, that a row belongs to.")
    ] = None,
    time: Annotated[str | None, _make_column_option("Puts each unit's rows in order.")] = None,
    per: Annotated[
        str | None,
        Option(metavar="UNIT", help="Earnings per second, minute, hour or day of --time."),
    ] = None,
    time_format: Annotated[str | None, Option(help="As for strptime, such as %d/%m/%Y.")] = None,
    time_unit: Annotated[
        str | None, Option(metavar="UNIT", help=f"Of plain numbers: {', '.join(TIME_UNITS)}.")
    ] = None,
    zone: Annotated[str | None, Option(help="Of local times, such as Europe/Brussels.")] = None,
    max_gap: Annotated[
        str | None, Option(metavar="TIME", help="A longer step is an outage. Such as 2h.")
    ] = None,
    episodes: Annotated[
        bool, Option("--episodes", help="Each unit is an episode, which ends with its last row.")
    ] = False,
    decimal: Annotated[str | None, Option(metavar=".|,", help="The decimal mark.")] = None,
    encoding: Annotated[str, Option(help="Of a text file.", show_default=False)] = "utf-8-sig",
    # Ignores RHOSTREAM_BROKER, so that only an explicit --broker changes a live agent.
    broker: Annotated[
        str | None, Option(metavar="URL", help="Also teach the running agent.")
    ] = None,
    source: Annotated[
        str | None,
        Option(metavar="NAME", help="With --broker: the system that the log is of, among several."),
    ] = None,
    prefix: options.Prefix = None,
) -> None:
    """Learn from a log of past decisions, and report what a better rule would earn."""
    agents = read_settings(config)
    binding = agents[agent].binding if agent in agents else None
    validate_time_zone("--zone", zone)
    for is_valid, message in (
        (time_unit in (None, *TIME_UNITS), f"--time-unit must be one of {', '.join(TIME_UNITS)}"),
        (agent in agents, f"{config} has no agent {agent!r}; it has {', '.join(agents)}"),
        (not (reward and cost), "pass either --reward or --cost"),
        (
            not per or ((time or binding) and per in SECONDS_PER_PERIOD),
            f"--per needs --time, and one of {', '.join(SECONDS_PER_PERIOD)}",
        ),
        (decimal in (None, ".", ","), "--decimal must be . or ,"),
        (_is_encoding(encoding), f"--encoding {encoding!r} is not known"),
        (
            agent in agents and not agents[agent].spaces.problem.is_tiled,
            "replay needs bins, not tiles",
        ),
    ):
        if not is_valid:
            raise RhostreamError(message)
    settings = agents[agent]
    mqtt_broker = find_broker(broker) if broker else None
    layout = LogLayout(
        action_column=action,
        reward_column=reward or cost,
        is_cost=bool(cost),
        unit_column=by,
        time_column=time,
        duration_unit_seconds=SECONDS_PER_PERIOD.get(per or ""),
        time_notation=TimeNotation(pattern=time_format, unit=time_unit, zone=zone),
        decimal_mark=decimal,
        encoding=encoding,
        max_gap_seconds=parse_duration("--max-gap", max_gap) if max_gap else None,
        units_are_episodes=episodes or (by or "").casefold() == "episode",
    )
    with make_progress_bar() as bar:
        parsed_log = read_log(log, settings, layout, _make_progress_callback(bar, "reading"))
        analysis = evaluate_log(parsed_log.transitions, settings.spaces)
    input_size = f"{parsed_log.row_count:,} rows in {parsed_log.unit_count:,} sequences"
    print(f"{len(parsed_log.transitions):,} transitions, from {input_size}")
    if parsed_log.skip_messages:
        print(
            "Steps that were left out, so that their sequence breaks there:",
            *parsed_log.skip_messages,
            sep="\n  ",
        )
    if out_of_range_counts := settings.spaces.count_out_of_range(parsed_log.transitions.state):
        print(format_out_of_range(out_of_range_counts.total(), out_of_range_counts))
    _print_analysis(analysis, per or "step")
    if len(analysis.policy) <= MAX_PRINTED_STATES:
        print()
        policy = [None if index < 0 else index for index in analysis.policy.tolist()]
        print_policy(analysis.grid, policy, analysis.values.tolist(), Format.TABLE, analysis.notes)
    if mqtt_broker:
        with make_progress_bar() as bar:
            on_progress = _make_progress_callback(bar, "sending")
            new_count = upload_log(parsed_log, settings, mqtt_broker, prefix, on_progress, source)
        duplicate_count = len(parsed_log.transitions) - new_count
        print(
            f"\n{agent} has stored {new_count:,} new transitions; "
            f"it had {duplicate_count:,} already."
        )


def _is_encoding(name: str) -> bool:
    try:
        return isinstance(codecs.decode(b"", name), str)
    except LookupError:
        return False


def _make_progress_callback(bar: Progress, description: str) -> Callable[[float], None]:
    task = bar.add_task(description, total=1)
    return lambda fraction: bar.update(task, completed=fraction)


def _print_analysis(analysis: LogEvaluation, unit: str) -> None:
    logged = analysis.logged
    learned = analysis.learned
    print(f"\nReward per {unit}")
    print(f"  the log's sample mean           {analysis.sample_mean:.6g}")
    print("In the long run, wherever the sequences start, on the log's own model")
    logged_estimate = _format_estimate(logged.in_sample_rho, logged.interval)
    print(f"  the logged policy               {logged_estimate}")
    if learned.caveat in FAILURE_CAUSES:
        print(f"  the learned policy              unknown: {FAILURE_CAUSES[learned.caveat]}")
    else:
        rhos = [rho for rho in (learned.rho, learned.rho_iterate) if rho is not None]
        uncorrected_estimate = _format_estimate(max(rhos, default=None), learned.interval)
        print(f"  the learned policy              {uncorrected_estimate}")
        print(f"  the same, less its likely luck  {format_number(learned.rho)}")
    if logged.interval and learned.interval and learned.interval[0] > logged.interval[1]:
        print("The learned policy is better, by more than chance explains.")
    else:
        print("The log is not enough to show that the learned policy is better.")
    if analysis.coverage_warnings:
        print("\nWhere the log cannot tell", *analysis.coverage_warnings, sep="\n  ")


def _format_estimate(rho: float | None, interval: tuple[float, float] | None) -> str:
    if interval is None:
        return f"{format_number(rho)}  (too little data for an interval)"
    return f"{format_number(rho)}  (95%: {' to '.join(map(format_number, interval))})"
