"""Parsing and validation of the settings file, and changes of settings."""

from random import Random

import numpy as np
import pytest

from rhostream import SettingsError
from rhostream.settings.files import read_settings
from support.harness import AgentHarness

AGENT_HEADER = '[agents.a]\nalgorithm = "r-learning"\n'
MINIMAL_AGENT = AGENT_HEADER + "states = 2\nactions = 2\n"


def read_toml_settings(tmp_path, text):
    path = tmp_path / "settings.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_settings(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            MINIMAL_AGENT + "stepsize = 0.1",
            "agent 'a': stepsize: is not a setting.*mean 'step_size'",
        ),
        (MINIMAL_AGENT + "discount = 0.9", "agent 'a': discount: is not a setting of r-learning"),
        (MINIMAL_AGENT + "epsilon = 2", "epsilon: must be a number from 0 to 1, or .* not 2"),
        (MINIMAL_AGENT + "epsilon = true", "epsilon: must be a number"),
        (MINIMAL_AGENT + "epsilon = nan", "epsilon: must be a number"),
        (MINIMAL_AGENT + "epsilon = 0.1\ntemperature = 1", "cannot be combined"),
        (
            MINIMAL_AGENT + "step_size = { power = 0.7, floor = 1 }",
            "step_size.floor: is not a setting",
        ),
        (MINIMAL_AGENT + "step_size = { start = 1, steps = 5 }", "step_size.end: is missing"),
        (MINIMAL_AGENT + "reward_range = [5, 1]", r"reward_range: must be \[low, high\]"),
        (MINIMAL_AGENT + "seed = 1.5", "seed: must be a whole number"),
        (MINIMAL_AGENT.replace("r-learning", "r_learning"), "did you mean 'r-learning'"),
        (MINIMAL_AGENT + "history = -1", "history: must be a whole number from 0"),
        (MINIMAL_AGENT + "mode = 'on'", "mode: must be one of live, guarded"),
        (MINIMAL_AGENT + "tilings = 4", "tilings: is not a setting of an agent without tiles"),
        (
            MINIMAL_AGENT + "step_size = { start = 2, end = 0, steps = 5 }",
            "step_size.start: must be a",
        ),
        (AGENT_HEADER + 'actions = 2\nstate.x = "readings"', "did you mean 'reading'"),
        (
            AGENT_HEADER + "actions = 2\nstate.x = { period = 0 }",
            "state.x.period: must be a number",
        ),
        (AGENT_HEADER + 'states = 2\nactions = "count"', "continuous actions are not supported"),
        (AGENT_HEADER + "states = 2", "actions: is missing"),
        (AGENT_HEADER + "stats = 2\nactions = 2", "'stats' is not a setting"),
        (AGENT_HEADER + "states = 0\nactions = 2", "must be a whole number, at least 1"),
        (AGENT_HEADER + 'states = 2\nactions = [3, "3.0"]', "labels 3 and '3.0' mean the same"),
        (AGENT_HEADER + "states = 2\nactions = []", "the list of labels is empty"),
        (AGENT_HEADER + "actions = 2\nstate.x = { min = 0, max = 1.5 }", "needs bins or tiles"),
        (AGENT_HEADER + "actions = 2\nstate.x = { min = 0, max = 1, bin = 3 }", "mean 'bins'"),
        (AGENT_HEADER + "actions = 2\nstate = { min = 0, max = 1 }", "name the field"),
        (AGENT_HEADER + "actions = 2\nstate.x = 9999\nstate.y = 9999", "limit is 1,000,000"),
        (AGENT_HEADER + 'env = "acess-control"', "did you mean 'access-control'"),
        (AGENT_HEADER + 'env = "access-control"\nenv_args = { p = 2 }', "p must be above 0"),
        ('[agents."a/b"]\nstates = 2\nactions = 2', "agent name 'a/b'"),
        ("[agent.a]\nstates = 2", "did you mean 'agents'"),
        ("[agents]\nstates = 2", "must be a table"),
        ("", r"has no \[agents.NAME\]"),
        ("[agents.a", "not valid TOML"),
        (MINIMAL_AGENT.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_invalid_settings_raise_a_specific_error(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message):
        read_toml_settings(tmp_path, text)


def test_a_byte_order_mark_and_crlf_are_accepted(tmp_path):
    windows_bytes = MINIMAL_AGENT.replace("\n", "\r\n").encode("utf-8-sig")
    assert (
        read_toml_settings(tmp_path, windows_bytes)["a"].values
        == read_toml_settings(tmp_path, MINIMAL_AGENT)["a"].values
    )


def test_spaces_come_from_a_simulator_with_its_arguments(tmp_path):
    spaces = read_toml_settings(
        tmp_path, AGENT_HEADER + 'env = "access-control"\nenv_args.servers = 4'
    )["a"].spaces
    assert spaces.problem.shape == (20, 2)
    assert spaces.encode_state({"free": 3, "priority": 2}) == (3, 2)
    assert spaces.encode_action("accept") == 1


@pytest.mark.parametrize("algorithm", ["r-learning", "differential-q"])
def test_setting_step_size_disables_the_rare_action_correction(algorithm):
    bench = AgentHarness(algorithm=algorithm, states=1)
    rng = Random(0)
    bench.send_messages(*([0, int(n % 4000 == 0), rng.gauss(0, 3), 0] for n in range(8000)))
    values = bench.values
    assert values[0, 1] - bench.state.policy_view.get_preferences()[0, 1] > 0.8
    bench.change_settings(step_size=0.1)
    np.testing.assert_allclose(bench.state.policy_view.get_preferences(), values)
    bench.send_messages(*([0, n % 2, 0.8 * (n % 2), 0] for n in range(3000)))
    assert bench.state.policy_view.get_greedy_action((0,), None) == 1


@pytest.mark.parametrize("algorithm", ["r-learning", "q-learning"])
def test_untried_actions_take_a_changed_initial_value(algorithm):
    bench = AgentHarness(algorithm=algorithm, states=1)
    bench.send_messages([0, 0, 1, 0])
    ((learned_value, _),) = bench.values
    bench.change_settings(initial_value=7)
    assert bench.values.tolist() == [[learned_value, 7]]
    bench.change_settings()
    np.testing.assert_array_equal(bench.values, [[learned_value, np.nan]])
