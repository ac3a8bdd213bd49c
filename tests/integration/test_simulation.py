"""The commands that run experiments, and plug-ins."""

import csv
import json
import re
import subprocess
import sys
import tomllib

import pytest

import rhostream as sdk
from rhostream.simulation.comparison import compute_mean_and_margin
from support.servers import REPOSITORY_ROOT, get_error_line, run_cli


def test_installed_plugin_provides_a_simulator_and_a_learner(tmp_path, start_service):
    install_command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-build-isolation"]
    site_directory = tmp_path / "site"
    subprocess.run(
        [
            *install_command,
            "--no-index",
            "--target",
            site_directory,
            REPOSITORY_ROOT / "examples/plugin",
        ],
        check=True,
    )
    env = {"PYTHONPATH": str(site_directory)}
    assert "plug-in: kiosk:Kiosk" in run_cli("envs", env=env).stdout
    assert "reward: 3.000000" in run_cli("solve", "kiosk", "--set", "meal=30", env=env).stdout
    check_script = "import kiosk, rhostream_agents.checks as c; c.check_learner(kiosk.Myopic)"
    subprocess.run([sys.executable, "-c", check_script], check=True, env=env)
    service = start_service('[agents.k]\nalgorithm = "myopic"\nenv = "kiosk"', env=env)
    simulate_command = [
        "simulate",
        f"{REPOSITORY_ROOT}/examples/plugin/kiosk.py:Kiosk",
        "--agent",
        "k",
    ]
    assert (
        run_cli(*simulate_command, "--steps", 3000, "--broker", service.broker_url).returncode == 0
    )
    service.kill()
    assert service.start().wait_for_transitions("k", 3000)["values"] == [[2, 5]]


def test_compare_prints_the_optimum_and_writes_curves(tmp_path):
    csv_path = tmp_path / "runs.csv"
    plot_path = tmp_path / "curves.png"
    result = run_cli(
        *("compare", "printer-mail", "--seeds", 2, "--steps", 20_000),
        *("--algorithms", "q-learning:discount=0.7,q-learning:discount=0.9", "r-learning"),
        *("--csv", csv_path, "--plot", plot_path),
    )
    assert "The optimum is 2.000000" in result.stdout, result.stderr
    with csv_path.open() as file:
        last_rows = {(row["algorithm"], row["seed"]): row for row in csv.DictReader(file)}
    assert list(last_rows["r-learning", "0"]) == [
        "algorithm",
        "seed",
        "steps",
        "earned",
        "greedy",
        "rho",
    ]
    assert [round(float(row["greedy"]), 6) for row in last_rows.values()] == [1, 1, 2, 2, 2, 2]
    assert float(last_rows["r-learning", "0"]["rho"]) == pytest.approx(2, abs=0.02)
    assert plot_path.read_bytes().startswith(b"\x89PNG")


def test_intervals_use_students_t():
    assert compute_mean_and_margin([1, 2, 3]) == pytest.approx((2, 4.303 / 3**0.5), rel=1e-3)
    assert compute_mean_and_margin([0, 2] * 10)[1] == pytest.approx(2.093 / 19**0.5, rel=1e-3)


def test_solve_prints_the_optimal_policy_for_a_discount():
    assert re.search(r"home +printer", run_cli("solve", "printer-mail", "--discount", 0.8).stdout)
    result = run_cli("solve", "printer-mail", "--discount", 0.81, "--format", "json")
    assert json.loads(result.stdout)[0]["action"] == "mail"
    assert "no model to solve" in get_error_line(run_cli("solve", "CartPole-v1"))


def test_init_applies_range_options():
    command = ["init", "CartPole-v1", "--algorithm", "actor-critic"]
    assert 'state.1 = "reading"' in run_cli(*command).stdout
    text = run_cli(*command, "--range", "1=-3:3", "--range", "3=-4:4:6").stdout
    settings = tomllib.loads(text)["agents"]["cartpole-v1"]
    assert (settings["discount"], settings["state"]["3"]) == (
        0.99,
        {"min": -4, "max": 4, "tiles": 6},
    )
    assert sdk.make_agent(**settings).act([0, 0, 0, 0]) in (0, 1)


def test_policy_prints_labels_verbatim_and_escapes_csv_formulas(start_service):
    labels = 'state.room = ["=1+1", "[red]hall, east"]\nactions = ["@open", "shut"]\n'
    service = start_service('[agents.a]\nalgorithm = "q-learning"\n' + labels)
    with sdk.connect_sync("a", service.broker_url) as agent:
        agent.observe("=1+1", "@open", -2, 1)
    command = ["policy", "a", "--http", service.http_address]
    assert run_cli(*command, "--format", "csv").stdout.splitlines() == [
        "room,action,value of @open,value of shut",
        "'=1+1,'@open,-2.0,",
        '"[red]hall, east",,,',
    ]
    expected_entry = {
        "state": {"room": "=1+1"},
        "action": "@open",
        "values": {"@open": -2, "shut": None},
    }
    assert json.loads(run_cli(*command, "--format", "json").stdout)[0] == expected_entry | {
        "unsure": True
    }
    assert "[red]hall, east" in run_cli(*command).stdout
    assert "the agents are: a" in get_error_line(
        run_cli("policy", "b", "--http", service.http_address)
    )
