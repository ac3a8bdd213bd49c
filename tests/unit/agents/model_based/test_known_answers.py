"""The default learner's solvers and estimators, on cases with closed-form answers."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.learner import PlanType
from rhostream_agents.model_based.config import DEFAULT_CONFIG, DriftConfig, PolicyIterationConfig
from rhostream_agents.model_based.evaluation.gain import compute_batch_means_margin
from rhostream_agents.model_based.learner import ModelBased, ModelSettings
from rhostream_agents.model_based.models.base import FieldSummary, Outcomes
from rhostream_agents.model_based.models.counts import MASK_BITS, NODE_BITS, Counts, D, N, R
from rhostream_agents.model_based.models.drift import compute_drift_score
from rhostream_agents.model_based.models.graph import TransitionGraph
from rhostream_agents.model_based.planning.grid import GridPlanner
from rhostream_agents.model_based.planning.lspi import LspiPlanner
from rhostream_agents.model_based.planning.policy_iteration import FiniteMdp
from rhostream_agents.problem import Problem
from rhostream_agents.transitions import Transitions


def count_steps(steps):
    """Count (state, action, reward, duration, next state) tuples, for two actions."""
    state, action, reward, duration, next_state = np.array(steps, float).T.copy()
    pair = (2 * state + action).astype(np.int64)
    keys = pair << NODE_BITS | next_state.astype(np.int64) << MASK_BITS
    return Counts.from_steps(keys, reward, duration, np.zeros(len(keys)))


def solve_steps(steps, max_dense_pairs):
    graph = TransitionGraph(count_steps(steps), 2, lambda nodes: np.ones((len(nodes), 2), bool), 20)
    config = PolicyIterationConfig(max_dense_pairs=max_dense_pairs)
    mdp = FiniteMdp(graph, graph.sums[[N, R, D]], 1e-9, config)
    return mdp.iterate_policy(0.0, mdp.reward)


@pytest.mark.parametrize("max_dense_pairs", [500, 0], ids=["exact", "sweeps"])
def test_policy_iteration_gives_up_a_reward_for_a_better_cycle(max_dense_pairs):
    """Staying pays 1. Leaving pays 0, and then 9 in 2 time units, from a state left at rate 1/2."""
    steps = [(0, 0, 1, 1, 0), (0, 1, 0, 1, 1), (1, 0, 9, 2, 0), (1, 0, 9, 2, 1)]
    solution = solve_steps(steps, max_dense_pairs)
    rho = (0 + 2 * 9) / (1 + 2 * 2)
    assert solution.rho == pytest.approx(rho, rel=1e-5)
    stay, leave, collect = solution.q[:3]
    assert [leave - stay, collect - leave] == pytest.approx([rho - 1, rho], rel=1e-4)
    assert solution.chain.compute_frequencies() == pytest.approx([1 / 5, 2 / 5], rel=1e-4)


@dataclass(frozen=True)
class LinearModel:
    """A `FactoredModel`: x' = x / 2 + action ± 0.25 in each field, with a reward of x - 1.5 action.

    An action adds 2 to the sum of all later x, so it is worth its cost. The discount shrinks that.
    """

    field_count: int
    termination_probability: float = 0.0
    has_reward_formula = True
    mean_outcome_count = 2.0
    is_action_modeled = np.ones(2, bool)

    @property
    def transitions(self):
        states = np.random.default_rng(0).uniform(-1, 3, (400, self.field_count))
        states[0] = 2
        actions = np.arange(400) % 2
        return Transitions.from_columns(
            state=states, action=actions, reward=actions, next_state=states
        )

    @property
    def fields(self):
        columns = enumerate(self.transitions.state.T)
        return [FieldSummary(n, values, (-np.inf, np.inf)) for n, values in columns]

    @property
    def start_states(self):
        return np.zeros((1, self.field_count))

    def predict_outcomes(self, states, actions):
        query = np.repeat(np.arange(len(states)), 2)
        noise = np.tile([-0.25, 0.25], len(states))[:, None]
        return Outcomes(
            reward=states.mean(axis=1) - 1.5 * actions,
            duration=np.ones(len(states)),
            query_index=query,
            next_state=states[query] / 2 + actions + noise,
            probability=np.full(len(query), 0.5),
            termination_probability=np.full(len(query), self.termination_probability),
        )

    def predict_masks(self, states):
        return np.ones((1, len(states), 2), bool)

    def with_resolution(self, resolution):
        return self


def solve_linear_model(planner_type, model, horizon=None):
    """Return the plan, and its values where all fields are 0 and where all are 2."""
    defaults = DEFAULT_CONFIG.planning
    config = copy.replace(defaults, grid=copy.replace(defaults.grid, tolerance=1e-9))
    plan = planner_type(config, step_count=400, horizon=horizon).solve(model)
    fields = tuple(Field(f"x{n}", FieldKind.READING, -1, 3, 1) for n in range(model.field_count))
    states = np.outer([0.0, 2.0], np.ones(model.field_count))
    return plan, plan.compute_values(Problem(fields, 2), states).values


@pytest.mark.parametrize(
    ("planner_type", "field_count"),
    [(GridPlanner, 1), (GridPlanner, 2), (LspiPlanner, 1), (LspiPlanner, 7)],
)
def test_a_planner_finds_the_values_of_a_linear_system(planner_type, field_count):
    plan, values = solve_linear_model(planner_type, LinearModel(field_count))
    slope = 1 / (1 - plan.discount / 2)
    assert values[1] - values[0] == pytest.approx(2 * slope, abs=1e-3)
    assert values[:, 1] - values[:, 0] == pytest.approx(plan.discount * slope - 1.5, abs=1e-3)
    assert plan.rho == pytest.approx(2 - 1.5, abs=2 * (1 - plan.discount) * slope + 1e-3)


@pytest.mark.parametrize("planner_type", [GridPlanner, LspiPlanner])
def test_a_planner_declines_an_investment_when_episodes_are_short(planner_type):
    model = LinearModel(field_count=1, termination_probability=0.5)
    _, values = solve_linear_model(planner_type, model, horizon=10)
    discount = 0.9 * 0.5
    slope = 1 / (1 - discount / 2)
    expected = np.add.outer([0, 2 * slope], [0, discount * slope - 1.5])
    np.testing.assert_allclose(values, expected, atol=1e-3)


def test_the_batch_means_margin_is_students_interval_for_symmetric_batches():
    batch_means = np.linspace(-1, 1, 20) + 7
    margin = compute_batch_means_margin(np.repeat(batch_means, 5), np.ones(100), batch_count=20)
    assert margin == pytest.approx(stats.t.ppf(0.975, 19) * stats.sem(batch_means))


def test_the_batch_means_interval_covers_an_autocorrelated_mean_95_times_in_100():
    noise = np.random.default_rng(0).normal(size=(1000, 2009))
    series = [np.convolve(row, np.ones(10), "valid") for row in noise]
    covered = [abs(x.mean()) <= compute_batch_means_margin(x, np.ones(2000), 20) for x in series]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)


def test_the_tabular_interval_of_one_pair_is_the_normal_interval():
    rewards = np.random.default_rng(0).normal(5, 2, 10_000)
    states = np.zeros((10_000, 1))
    learner = ModelBased(Problem((Field("x", FieldKind.INTEGER, 0, 0, 1),), 1), ModelSettings())
    learner.learn(
        Transitions.from_columns(
            state=states, action=states[:, 0], reward=rewards, next_state=states
        )
    )
    learner.adopt_plan(PlanType.EVALUATION, learner.create_job(PlanType.EVALUATION)())
    expected = stats.norm.interval(0.95, rewards.mean(), stats.sem(rewards))
    assert learner.estimate().interval == pytest.approx(expected, abs=2e-4)


def test_the_drift_score_of_a_shifted_mean_is_its_z_test():
    earlier = count_steps([(0, 0, reward, 1, 0) for reward in [-1, 1] * 150])
    recent = count_steps([(0, 0, reward, 1, 0) for reward in [0, 2] * 50])
    variance = 1 + 0.25 * 0.75
    squared_z = 1 / (variance * (1 / 300 + 1 / 100))
    threshold = 2 * math.log(1 + 2) + DriftConfig().max_offset  # for two tests
    score = compute_drift_score(earlier + recent, recent, DriftConfig())
    assert score == pytest.approx(squared_z / threshold)
    assert score > 1


def test_the_drift_score_of_changed_next_states_is_their_deviance():
    earlier = count_steps([(0, 0, 0, 1, 0)] * 240 + [(0, 0, 0, 1, 1)] * 60)
    recent = count_steps([(0, 0, 0, 1, 0)] * 20 + [(0, 0, 0, 1, 1)] * 80)
    deviance = stats.power_divergence([80, 60], [35, 105], lambda_="log-likelihood").statistic
    score = compute_drift_score(earlier + recent, recent, DriftConfig())
    assert score == pytest.approx(deviance / (2 * math.log(1 + 2) + DriftConfig().max_offset))


def test_the_drift_score_of_equal_samples_is_zero():
    counts = count_steps([(0, 0, 1, 1, 0), (0, 0, 3, 2, 1)] * 50)
    assert compute_drift_score(counts + counts, counts, DriftConfig()) == 0
