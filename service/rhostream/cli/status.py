"""`rhostream status`."""

import json
import time
from typing import Annotated, Any

from typer import Option

from rhostream.cli import options
from rhostream.cli.api import fetch_json
from rhostream.cli.output import format_input, format_number, format_out_of_range
from rhostream.reporting.health_issues import HealthLevel, IssueKind
from rhostream.server.broker_drops import DROPPED_MESSAGE_TEMPLATE

MAX_LISTED_ITEMS = 5

type Line = tuple[str, str | None]  # a label and its text; a line without text is omitted


def print_status(
    http: options.HttpAddress = options.DEFAULT_HTTP_ADDRESS,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what is wrong, and each agent's rho, rate, sources and last refusals."""
    agents = fetch_json(http, "agents")
    if as_json:
        print(json.dumps(agents, indent=2))
        return
    agents.sort(key=lambda agent: list(HealthLevel).index(agent["health"]["level"]), reverse=True)
    service = fetch_json(http, "service")
    service_issues = service["health"]["troubles"]
    sections = (
        [_format_section("the service", _format_issues(service_issues))] if service_issues else []
    )
    unhealthy_count = sum(bool(agent["health"]["troubles"]) for agent in agents)
    if unhealthy_count and len(agents) > 1:
        verb = "needs" if unhealthy_count == 1 else "need"
        sections.append(f"{unhealthy_count} of {len(agents)} agents {verb} attention.")
    sections += map(_format_agent, agents)
    if remote_agents := service["elsewhere"]:
        sections.append(f"still starting, or on another instance: {', '.join(remote_agents)}")
    dropped_count = max((agent.get("broker_dropped") or 0 for agent in agents), default=0)
    if dropped_count and all(
        issue["kind"] != IssueKind.BROKER_DROPPING for issue in service_issues
    ):
        sections.append(f"note: {DROPPED_MESSAGE_TEMPLATE.format(dropped_count)}")
    print("\n\n".join(sections))


def _format_section(heading: str, lines: list[Line]) -> str:
    return "\n".join([heading, *(f"  {label:12} {text}" for label, text in lines if text)])


def _format_issues(issues: list[dict[str, str]]) -> list[Line]:
    return [
        line
        for issue in issues
        for line in ((issue["level"], issue["text"]), ("to do", issue["remedy"]))
    ]


def _format_advantage(agent: dict[str, Any]) -> list[Line]:
    if agent["advantage_verdict"] is None:
        return []
    bounds = agent["advantage_interval"]
    value = agent["advantage"]
    interval = f" (95%: {' to '.join(map(format_number, bounds))})" if bounds else ""
    baseline = f" above the baseline's {format_number(agent['earnings']['baseline'])}"
    return [
        ("learner", agent["advantage_verdict"]),
        ("advantage", None if value is None else f"{format_number(value)}{baseline}{interval}"),
        ("saved so far", format_number(agent["cumulative_advantage"])),
    ]


def _format_timestamp(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def _format_agent(agent: dict[str, Any]) -> str:
    health = agent["health"]
    if agent.get("set_aside"):
        return _format_section(f"{agent['name']} (set aside)", _format_issues(health["troubles"]))
    source_names = [source["name"] for source in agent["sources"]]
    latest_sources = (
        f"; latest: {', '.join(source_names[:MAX_LISTED_ITEMS])}" if source_names else ""
    )
    fraction = agent["learner_share"]
    share = "" if fraction is None else f"; the learner's share is {fraction:.0%}"
    actor = "nobody" if agent["acting"] == "nobody" else f"the {agent['acting']}"
    unit = " an episode" if agent["rho_unit"] == "episode" else ""
    lines = [
        *(_format_issues(health["troubles"]) or [("health", health["state"])]),
        ("relearning", None if agent["relearning"] is None else f"{agent['relearning']:.0%} done"),
        ("rho", f"{format_number(agent['rho'])}{unit} ({agent['verdict']})"),
        (
            "95% interval",
            agent["rho_interval"] and " to ".join(map(format_number, agent["rho_interval"])),
        ),
        ("earning", format_number(agent["reward_rate"])),
        ("mode", f"{agent['mode']}; {actor} acts{share}"),
        ("because", agent["reason"]),
        *_format_advantage(agent),
        ("transitions", f"{agent['transitions']:,}, at {agent['rate']:,.1f} a second"),
        ("sources", f"{agent['active_sources']:,} active{latest_sources}"),
        (
            "dropped",
            "{rejected:,} refused, {duplicates:,} duplicates, {missing:,} missing".format(**agent)
            + f" (the first two since the start at {_format_timestamp(agent['counted_since'])})",
        ),
        ("history", f"{agent['history']:,} transitions"),
    ]
    lines += [("input", format_input(summary)) for summary in agent["inputs"]]
    if agent["skipped"]:
        lines.append(("not learned", f"{agent['skipped']:,} steps"))
    for gap in agent["gaps"][:MAX_LISTED_ITEMS]:
        lines.append(
            ("gap", f"{_format_timestamp(gap['start'])}, {gap['steps']:,} steps: {gap['cause']}")
        )
    if agent["out_of_range"]:
        lines.append(
            ("note", format_out_of_range(agent["out_of_range"], agent["out_of_range_by_field"]))
        )
    if agent["unrewarded"]:
        lines.append(("note", f"{agent['unrewarded']:,} actions got no reward in time"))
    for outlier in agent["last_outliers"][:MAX_LISTED_ITEMS]:
        text = "{of} = {value:g} in transition {transition:,}, unless it recurs".format(**outlier)
        lines.append(("set aside", text))
    for refusal in agent["refusals"][:MAX_LISTED_ITEMS]:
        repeats = f", {refusal['count']:,} times" if refusal["count"] > 1 else ""
        origin = f"{_format_timestamp(refusal['time'])}{repeats} from {refusal['source']!r}"
        lines.append(("refused", f"{origin}: {refusal['message']}"))
    return _format_section(f"{agent['name']} ({agent['algorithm']})", lines)
