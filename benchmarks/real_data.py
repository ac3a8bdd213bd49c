"""Results on two public logs. Run: python -m benchmarks.real_data [PART ...]

Set TRACES to a directory with bus_engines.csv and llm_requests.csv.
"""

import runpy
from pathlib import Path

from benchmarks.common import Table, run_parts
from rhostream.log_import.log_reader import read_log
from rhostream.log_import.policy_analysis import evaluate_log
from rhostream.log_import.table import LogLayout
from rhostream.settings.agents import parse_agent_settings
from support.servers import REPOSITORY_ROOT
from support.systems import TRACE_DIRECTORY

BUS_SETTINGS = {
    "actions": ["keep", "replace"],
    "state": {"miles": {"min": 0, "max": 400_000, "bins": 16}},
}


def measure_buses():
    settings = parse_agent_settings("buses", BUS_SETTINGS)
    layout = LogLayout("decision", "cost", True, unit_column="bus")
    log = read_log(
        Path(TRACE_DIRECTORY, "bus_engines.csv"), settings, layout, lambda progress: None
    )
    findings = evaluate_log(log.transitions, settings.spaces)
    first_replacement_bin = findings.policy.tolist().index(1)
    miles = settings.spaces.problem.fields[0].edges[first_replacement_bin]

    def format_row(label, rho, interval):
        return [label, f"{rho:.3f}", " to ".join(f"{end:.3f}" for end in interval or ())]

    rows = [
        format_row(
            f"the sample mean of {len(log.transitions):,} transitions", findings.sample_mean, None
        ),
        format_row("the logged policy", findings.logged.in_sample_rho, findings.logged.interval),
        format_row(
            f"the learned policy, which replaces from {miles:,.0f} miles",
            findings.learned.rho,
            findings.learned.interval,
        ),
    ]
    return Table(["", "reward a month", "95% interval"], rows)


def measure_llm_requests():
    run_experiment = runpy.run_path(REPOSITORY_ROOT / "examples/llm_gateway.py")["run_experiment"]
    rewards = run_experiment(Path(TRACE_DIRECTORY, "llm_requests.csv"))
    rows = [[rule, f"{reward:.3f}"] for rule, reward in rewards.items()]
    return Table(["rule", "reward a request"], rows)


if __name__ == "__main__":
    run_parts([measure_buses, measure_llm_requests])
