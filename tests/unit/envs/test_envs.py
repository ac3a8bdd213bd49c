import copy
import pickle
from decimal import Decimal
from fractions import Fraction

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import rhostream
from rhostream.simulation.runner import Simulation
from rhostream_envs import solver
from rhostream_envs.errors import EnvError
from rhostream_envs.loading import BUILT_IN_ENVS
from rhostream_envs.model import model_of
from rhostream_envs.solver import compute_gain, solve
from rhostream_envs.task import Outcome, Task
from support.streams import train_in_simulation

REFERENCE_OPTIMA = [
    ("access-control", {}, None, 3.734421),
    ("access-control", {"h": 0.25}, None, 2.747642),
    ("printer-mail", {}, None, 2),
    ("river-swim", {}, None, 0.428622),
    ("inventory", {}, None, 7.472577),
    ("maintenance", {}, None, 8.483347),
    ("routing", {}, None, 2.401172),
    ("battery", {}, None, 5.309723),
    ("autoscaling", {}, None, 5.672103),
    ("Taxi-v4", {}, 1, 7.93),
    ("CliffWalking-v1", {}, 1, -13),
]


@pytest.mark.parametrize(("name", "arguments", "discount", "expected"), REFERENCE_OPTIMA)
def test_solver_finds_the_reference_optimum(name, arguments, discount, expected):
    model = model_of(rhostream.make_env(name, **arguments))
    assert round(solve(model, discount).optimum, 6) == expected


@pytest.mark.parametrize("max_dense_states", [600, 0])
def test_gain_of_fixed_access_control_policies(monkeypatch, max_dense_states):
    monkeypatch.setattr(solver, "MAX_DENSE_STATES", max_dense_states)
    model = model_of(rhostream.make_env("access-control"))
    priority = np.arange(44) % 4
    assert compute_gain(model, (priority >= 2).astype(int)) == pytest.approx(3.666296, abs=1e-6)
    assert compute_gain(model, np.ones(44, int)) == pytest.approx(3.0055, abs=1e-4)


def test_policy_that_rejects_in_the_initial_states_has_zero_gain():
    model = model_of(rhostream.make_env("access-control"))
    assert compute_gain(model, (np.arange(44) < 40).astype(int)) == 0


class MultichainTask(Task):
    """The first action selects one of two absorbing states, with gains 1 and 2."""

    def __init__(self):
        super().__init__({"position": 3}, ["left", "right"])

    def outcomes(self, state, action):
        yield Outcome(1, state if state[0] else (1 + action,), (50 * (1 - action), 1, 2)[state[0]])


def test_solver_prefers_the_higher_gain_to_a_transient_reward():
    model = model_of(MultichainTask())
    solution = solve(model)
    assert solution.optimum == pytest.approx(2, abs=1e-9)
    assert solution.policy[0] == 1
    assert compute_gain(model, np.zeros(3, int)) == pytest.approx(1, abs=1e-9)


class TableTask(Task):
    """A two-state task. `table` maps each allowed (state, action) to its outcomes."""

    def __init__(self, table):
        super().__init__({"position": 2}, ["first", "second"])
        self.table = table

    def allowed(self, state):
        return [action for action in range(2) if (state[0], action) in self.table]

    def outcomes(self, state, action):
        return self.table[state[0], action]


TWO_STATE_MDP = {
    (0, 0): [Outcome(1, (0,), reward=1)],
    (0, 1): [Outcome(1 / 2, (0,), reward=0), Outcome(1 / 2, (1,), reward=0)],
    (1, 0): [Outcome(1 / 4, (0,), reward=3), Outcome(3 / 4, (1,), reward=3)],
    (1, 1): [Outcome(1, (0,), reward=5)],
}
PERIODIC_SEMI_MDP = {
    (0, 0): [Outcome(1, (1,), reward=1, duration=1)],
    (0, 1): [Outcome(1, (1,), reward=8, duration=5)],
    (1, 0): [Outcome(1, (0,), reward=5, duration=2)],
}


def test_solver_matches_the_analytic_gain_and_bias():
    # The policy (1, 0) has the stationary distribution (1/3, 2/3), so its gain g is 2/3 * 3 = 2.
    # With the bias h(0) = 0, the equation h(0) + g = (h(0) + h(1)) / 2 gives h(1) = 4.
    # The other actions have q(0, 0) = 1 - g + h(0) = -1 and q(1, 1) = 5 - g + h(0) = 3.
    solution = solve(model_of(TableTask(TWO_STATE_MDP)))
    assert solution.optimum == pytest.approx(2, abs=1e-9)
    assert solution.policy.tolist() == [1, 0]
    assert solution.values == pytest.approx(np.array([[-1, 0], [4, 3]]), abs=1e-9)


def test_solver_matches_the_analytic_gain_and_bias_with_durations():
    # The cycle earns (1 + 5) / (1 + 2) = 2 with action 0, and (8 + 5) / (5 + 2) with action 1.
    # With h(0) = 0, h(1) = 5 - 2 * 2 = 1, and q(0, 1) = 8 - 2 * 5 + h(1) = -1.
    model = model_of(TableTask(PERIODIC_SEMI_MDP))
    solution = solve(model)
    assert solution.optimum == pytest.approx(2, abs=1e-9)
    assert solution.policy.tolist() == [0, 0]
    expected_values = np.array([[0, -1], [1, np.nan]])
    assert solution.values == pytest.approx(expected_values, abs=1e-9, nan_ok=True)
    assert compute_gain(model, np.array([1, 0])) == pytest.approx(13 / 7, abs=1e-9)


def test_solver_matches_the_analytic_discounted_values():
    # At discount 1/4 the myopic policy is optimal: v(0) = 1 / (1 - 1/4), and v(1) = 5 + v(0) / 4.
    # q(0, 1) = (v(0) + v(1)) / 8, and q(1, 0) = 3 + (v(0) + 3 * v(1)) / 16.
    solution = solve(model_of(TableTask(TWO_STATE_MDP)), discount=1 / 4)
    assert solution.optimum == pytest.approx(4 / 3, abs=1e-12)
    assert solution.policy.tolist() == [0, 1]
    expected_values = np.array([[4 / 3, 5 / 6], [49 / 12, 16 / 3]])
    assert solution.values == pytest.approx(expected_values, abs=1e-12)


@pytest.mark.parametrize("max_dense_states", [600, 0])
@pytest.mark.parametrize(
    ("policy", "expected_gain"),
    [
        ([0, 0], 1),  # stationary distribution (1, 0)
        ([1, 0], 2),  # (1/3, 2/3)
        ([1, 1], 5 / 3),  # (2/3, 1/3)
        ([[0.5, 0.5], [0.5, 0.5]], 3 / 2),  # (5/7, 2/7), with mean rewards 1/2 and 4
        ([-1, -1], 3 / 2),  # no allowed action, so uniformly random
    ],
)
def test_gain_matches_the_stationary_reward(monkeypatch, max_dense_states, policy, expected_gain):
    monkeypatch.setattr(solver, "MAX_DENSE_STATES", max_dense_states)
    model = model_of(TableTask(TWO_STATE_MDP))
    assert compute_gain(model, np.array(policy)) == pytest.approx(expected_gain, abs=1e-9)


TOO_LARGE_TO_SOLVE = (
    "criss-cross",
    "shortest-queue",
    "swing-up",
    "house",
    "floor-heating",
    "home-battery",
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [name for name in BUILT_IN_ENVS if name not in TOO_LARGE_TO_SOLVE])
def test_env_conforms_to_gymnasium_and_to_its_model(name):
    env = rhostream.make_env(name)
    check_env(env, skip_render_check=True)
    agent = rhostream.make_agent("random", env=name, seed=0)
    simulation = Simulation(env, agent, seed=0)
    reward_rates = []
    for _ in range(20):
        previous_total = simulation.total_reward
        simulation.run(1000)
        reward_rates.append((simulation.total_reward - previous_total) / 1000)
    expected_gain = compute_gain(model_of(env), agent.greedy_actions())
    assert abs(np.mean(reward_rates) - expected_gain) < 4 * np.std(reward_rates) / 20**0.5
    assert simulation.episode_count == 0


class RandomObservationEnv(gymnasium.Env):
    def __init__(self, observation_space):
        self.observation_space = observation_space
        self.action_space = spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), np.float32(action), np.False_, False, {}


BOX = spaces.Box(-1, 1, (2,))
OBSERVATION_SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 3], start=[1, -1]),
    spaces.MultiDiscrete([[2, 3], [2, 2]]),
    spaces.MultiBinary(3),
    spaces.Tuple([spaces.Discrete(2), BOX]),
    spaces.Tuple([spaces.Dict(a=spaces.Discrete(2)), spaces.Tuple([spaces.Discrete(2)])]),
    spaces.Dict(b=BOX, a=spaces.Dict(x=spaces.Discrete(2), y=spaces.Box(0, 1, ()))),
    spaces.Dict(one=spaces.Box(0, 1, (1,))),
    spaces.Box(0, 3, (2, 2), np.uint8),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.Box(0, 1, ()),
]


@pytest.mark.parametrize("algorithm", ["r-learning", "q-learning"])
@pytest.mark.parametrize("observation_space", OBSERVATION_SPACES, ids=str)
def test_standard_observation_spaces_are_supported(observation_space, algorithm):
    observation_space.seed(0)
    arguments = {"observation_space": observation_space}
    agent = rhostream.make_agent(
        algorithm, env="test_envs:RandomObservationEnv", env_args=arguments, seed=0
    )
    simulation = Simulation(RandomObservationEnv(observation_space), agent, 0)
    simulation.run(200)
    assert 5 < agent.reward_rate < 6
    assert len({agent.spaces.encode_state(observation_space.sample()) for _ in range(50)}) > 2


class StringLabelEnv(RandomObservationEnv):
    action_labels = ("low", "high")


def test_loaded_env_accepts_action_labels_and_indices():
    env = rhostream.make_env("test_envs:StringLabelEnv", observation_space=spaces.Discrete(1))
    assert [env.step(action)[1] for action in ("high", 5)] == [6, 5]


def test_error_names_an_invalid_next_state():
    task = MultichainTask()
    task.outcomes = lambda state, action: [Outcome(1, (3,), 0)]
    with pytest.raises(EnvError, match=r"\(0,\) leads to \(3,\), which is not a state"):
        model_of(task)


def test_unbounded_fields_need_no_range_and_continuous_actions_are_rejected():
    assert (
        rhostream.make_agent("sarsa", env="CartPole-v1").spaces.to_settings()["state"]["1"]
        == "reading"
    )
    with pytest.raises(rhostream.SettingsError, match="continuous actions"):
        rhostream.make_agent("sarsa", env="Pendulum-v1")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Taxi-v3", "did you mean 'Taxi-v4'"),
        ("test_envs:MultichainTaks", "did you mean 'MultichainTask'"),
        ("absent:Thing", "No module named 'absent'"),
        ("absent.py:Thing", "there is no file absent.py"),
        ("mine.py", "name the class too"),
        ("builtins:dict", "is not a gymnasium.Env"),
    ],
)
def test_invalid_env_name_raises_a_specific_error(name, message):
    with pytest.raises(EnvError, match=message):
        rhostream.make_env(name)


class InPlaceObservationEnv(gymnasium.Env):
    """Mutates one observation array. The reward is 1 if the action equals the state."""

    def __init__(self, convert_reward=float, convert_mask=list, is_nested=False):
        self.convert_reward = convert_reward
        self.convert_mask = convert_mask
        self.array = np.zeros(1, int)
        box = spaces.Box(0, 1, (1,), int)
        self.observation = {"x": self.array} if is_nested else self.array
        self.observation_space = spaces.Dict(x=box) if is_nested else box
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation, {"action_mask": self.convert_mask([1, 1])}

    def step(self, action):
        reward = self.convert_reward(int(action == self.array[0]))
        self.array[0] = self.np_random.integers(2)
        return self.observation, reward, False, False, {"action_mask": self.convert_mask([1, 1])}


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"is_nested": True},
        *({"convert_reward": value_type} for value_type in (bool, np.bool_, Decimal, Fraction)),
    ],
    ids=str,
)
def test_env_may_mutate_its_observation_and_return_any_reward_type(arguments):
    simulation = train_in_simulation(
        "model-based", "test_envs:InPlaceObservationEnv", 2000, env_args=arguments
    )
    assert simulation.total_reward > 0.96 * 2000
    assert [simulation.agent.greedy([state]) for state in (0, 1)] == [0, 1]


@pytest.mark.parametrize("mask", [[1, 0], [0, 1]])
@pytest.mark.parametrize("value_type", [list, np.int64, np.uint8, np.float32, np.bool_])
def test_action_mask_of_any_type_is_never_read_as_indices(mask, value_type):
    env = rhostream.make_env(
        "test_envs:InPlaceObservationEnv", convert_mask=lambda _: value_type(mask)
    )
    agent = rhostream.make_agent("random", env="test_envs:InPlaceObservationEnv")
    for state, *_, info in (env.reset(), env.step(0)):
        assert {agent.act(state, info["action_mask"]) for _ in range(30)} == {mask.index(1)}


def test_loaded_env_retains_its_class_and_can_be_copied():
    env = rhostream.make_env("test_envs:InPlaceObservationEnv")
    assert type(env) is InPlaceObservationEnv
    env.reset(seed=0)
    for env_copy in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        env_copy.convert_reward = lambda _: 7
        assert (env_copy.step(0)[1], env.array[0]) == (7, 0)


class NumericLabelEnv(gymnasium.Env):
    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(3)
    action_labels = (-1, 0, 1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.action_labels[action], False, False, {}


def test_numeric_action_labels_are_not_read_as_indices():
    env = rhostream.make_env("test_envs:NumericLabelEnv")
    assert [env.step(label)[1] for label in (-1, 0, 1)] == [-1, 0, 1]
    agent = rhostream.make_agent(env="test_envs:NumericLabelEnv", seed=0)
    Simulation(env, agent, 0).run(200)
    assert (agent.greedy(0), agent.rho) == (1, pytest.approx(1, abs=0.01))
