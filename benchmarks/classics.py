"""The textbook results, and their plots. Run: python -m benchmarks.classics [PART ...]"""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import rhostream
from benchmarks.common import IMAGE_DIRECTORY, Table, run_in_parallel, run_parts
from rhostream_envs.model import model_of
from rhostream_envs.solver import solve
from support import servers
from support.streams import (
    CART_POLE_FIELDS,
    collect_returns,
    compute_relative_gain,
    record_threshold_policy,
    run_episode,
    solve_threshold_policy,
    train_in_simulation,
    train_on_columns,
)

CLIFF_GOAL_STATE = 47
CLIFF_SETTINGS = {
    "q-learning": {"algorithm": "q-learning", "discount": 0.99},
    "sarsa": {"algorithm": "sarsa", "discount": 0.99},
    "sarsa, epsilon falling to 0": {
        "algorithm": "sarsa",
        "discount": 1,
        "initial_value": 0,
        "step_size": 0.1,
        "epsilon": {"start": 1, "end": 0, "steps": 2000},
    },
}
PREDICTION_CHECKPOINTS = np.geomspace(1000, 1_000_000, 13).astype(int)


def _make_figure(panel_count):
    figure = Figure(figsize=(5.2 * panel_count, 3.8), layout="constrained")
    return figure, figure.subplots(1, panel_count)


def _run_with_defaults(h, seed):
    """Return rho's relative error, and the greedy policy's gain relative to the optimum."""
    simulation = train_in_simulation("r-learning", "access-control", 500_000, seed, {"h": h})
    optimum = solve(model_of(simulation.env)).optimum
    return abs(simulation.agent.rho / optimum - 1), compute_relative_gain(simulation)


def measure_defaults():
    rows = []
    for h in (0.5, 0.25):
        jobs = [(h, seed) for seed in range(20)]
        errors, gains = np.array(run_in_parallel(_run_with_defaults, jobs)).T
        success_count = sum((errors <= 0.02) & (gains >= 0.99))
        rows.append([h, f"{success_count} of 20", f"{errors.max():.1%}", f"{gains.min():.1%}"])
    return Table(["h", "rho within 2% and policy at 99%", "largest error", "worst policy"], rows)


def measure_access_control():
    settings = {"initial_value": 0, "step_size": 0.01, "rho_step_size": 0.01, "averaging": True}
    simulation = train_in_simulation(
        "r-learning", "access-control", 2_000_000, 0, {"h": 0.25}, **settings
    )
    agent = simulation.agent
    solution = solve(model_of(simulation.env))
    figure, (left, right) = _make_figure(2)
    policy = agent.greedy_actions().reshape(11, 4)[1:].T
    left.imshow(policy, cmap="Blues", vmax=1.8, extent=(0.5, 10.5, 3.5, -0.5), aspect="auto")
    rows, columns = np.nonzero(solution.policy.reshape(11, 4)[1:].T)
    left.plot(columns + 1, rows, "k.")
    left.set_yticks(range(4), [1, 2, 4, 8])
    left.set(xlabel="free servers", ylabel="payment", xticks=range(1, 11))
    left.set_title("accepted: learned (blue), best (dots)")
    values = agent.values.reshape(11, 4, 2)
    values[0, :, 1] = -np.inf  # accepting is not allowed without a free server
    right.plot(values.max(axis=2), label=[f"pays {payment}" for payment in (1, 2, 4, 8)])
    right.set(xlabel="free servers", title=f"value of the best action; rho = {agent.rho:.2f}")
    right.legend()
    figure.savefig(IMAGE_DIRECTORY / "access-control.png", dpi=90)
    row = f"{agent.rho:.3f}", f"{solution.optimum:.3f}", f"{compute_relative_gain(simulation):.1%}"
    return Table(["rho", "the optimum", "the policy's share of it"], [row])


def measure_printer_mail():
    rows = []
    for algorithm, settings in (
        ("q-learning", {"discount": 0.7}),
        ("q-learning", {"discount": 0.9}),
        ("r-learning", {}),
    ):
        agents = [
            train_in_simulation(algorithm, "printer-mail", 50_000, seed, **settings).agent
            for seed in range(5)
        ]
        rho = f"{np.mean([agent.rho for agent in agents]):.4f}" if agents[0].rho else ""
        greedy_actions = ", ".join({agent.greedy("home") for agent in agents})
        rows.append([algorithm, settings.get("discount", ""), greedy_actions, rho])
    return Table(["learner", "discount", "picks, on all 5 seeds", "rho"], rows)


def _run_cliff_walking(settings, seed):
    """Return the episode returns during training, and the final greedy path."""
    simulation = train_in_simulation(env="CliffWalking-v1", step_count=0, seed=seed, **settings)
    returns = collect_returns(simulation, max_steps=200_000)
    return returns, run_episode(simulation.env, simulation.agent.greedy)


def measure_cliff():
    figure, (left, right) = _make_figure(2)
    left.imshow(np.isin(np.arange(48), range(37, 47)).reshape(4, 12), cmap="Greys", vmax=2)
    rows = []
    for index, (name, settings) in enumerate(CLIFF_SETTINGS.items()):
        runs = run_in_parallel(_run_cliff_walking, [(settings, seed) for seed in range(10)])
        returns_by_seed, paths = zip(*runs, strict=True)
        lengths = (str(len(path) - 1) if path[-1] == CLIFF_GOAL_STATE else "-" for path in paths)
        final_return = np.mean([np.mean(returns[-1000:]) for returns in returns_by_seed])
        rows.append([name, " ".join(lengths), f"{final_return:.1f}"])
        left.plot(*(np.array(divmod(np.array(paths[0]), 12))[::-1] + (index - 1) * 0.1))
        mean_returns = np.mean([returns[:3000] for returns in returns_by_seed], axis=0)
        right.plot(np.arange(50, 3001, 50), mean_returns.reshape(-1, 50).mean(1), label=name)
    left.set(title="greedy paths; the cliff is grey", xticks=[], yticks=[])
    right.set(xlabel="episodes", title="return while learning", ylim=(-100, 0))
    right.legend()
    figure.savefig(IMAGE_DIRECTORY / "cliff.png", dpi=90)
    return Table(
        ["learner", "steps of the greedy path, for each seed", "return of the last 1,000 episodes"],
        rows,
    )


def _evaluate_taxi_policy(policy):
    """Return table cells for the deliveries from all start states, and for their mean length."""
    env = rhostream.make_env("Taxi-v4")
    start_states = np.flatnonzero(env.unwrapped.initial_state_distrib).tolist()

    def select_action(state):
        return policy(state, env.unwrapped.action_mask(state))

    lengths = [len(run_episode(env, select_action, state)) - 1 for state in start_states]
    delivery_lengths = [length for length in lengths if length < 200]
    mean_length = f"{np.mean(delivery_lengths):.2f}" if delivery_lengths else ""
    return f"{len(delivery_lengths)} of 300", mean_length


def _run_taxi(algorithm, settings, limits):
    simulation = train_in_simulation(algorithm, "Taxi-v4", 0, **settings)
    collect_returns(simulation, **limits)
    agent = simulation.agent
    return _evaluate_taxi_policy(agent.act if algorithm == "random" else agent.greedy)


def measure_taxi():
    classic_settings = {"initial_value": 0, "step_size": 0.1, "discount": 0.6, "epsilon": 0.1}
    jobs = {
        "random": ("random", {}, {"max_episodes": 1}),
        "sarsa, classic": ("sarsa", classic_settings, {"max_episodes": 10_000}),
        "q-learning, classic": ("q-learning", classic_settings, {"max_episodes": 10_000}),
        "q-learning, defaults": ("q-learning", {}, {"max_steps": 500_000}),
    }
    results = run_in_parallel(_run_taxi, jobs.values())
    rows = [[name, *cells] for name, cells in zip(jobs, results, strict=True)]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = '[agents.taxi]\nalgorithm = "q-learning"\nenv = "Taxi-v4"'
        service = servers.ServiceProcess(directory, settings)
        stack.callback(service.start().stop)
        options = [
            "--agent",
            "taxi",
            "--steps",
            500_000,
            "--seed",
            0,
            "--broker",
            service.broker_url,
        ]
        servers.run_cli("simulate", "Taxi-v4", *options)
        policy = service.wait_for_transitions("taxi", 500_000)["policy"]
    cells = _evaluate_taxi_policy(lambda state, _: policy[state])
    rows.append(["q-learning, defaults, over MQTT", *cells])
    return Table(["learner", "delivered", "mean steps"], rows)


def _run_prediction(settings, seed):
    """Return the errors of the values (RMS over visits), rho and its iterate, per checkpoint."""
    step_count = PREDICTION_CHECKPOINTS[-1]
    columns = record_threshold_policy(step_count, seed)
    true_values, true_rho = solve_threshold_policy(settings.get("discount"))
    weights = np.bincount(columns[0], minlength=44) / step_count
    agent = train_on_columns([column[:1] for column in columns], "td", **settings)
    errors = []
    for checkpoint in PREDICTION_CHECKPOINTS:
        agent.observe_many(*(column[agent.transitions : checkpoint] for column in columns))
        value_errors = np.nan_to_num(agent.values[:, 0]) - true_values
        if "discount" not in settings:  # differential values are defined only up to a constant
            value_errors -= weights @ value_errors
        estimates = agent.rho, agent.rho_iterate
        rho_errors = [abs(rho - true_rho) if rho else np.nan for rho in estimates]
        errors.append([np.sqrt(weights @ value_errors**2), *rho_errors])
    return errors


def measure_prediction():
    def compute_mean_errors(**settings):
        jobs = [(settings, seed) for seed in range(4)]
        return np.mean(run_in_parallel(_run_prediction, jobs), axis=0).T

    figure, (rule_axes, power_axes, rho_axes) = _make_figure(3)
    rows = []
    for criterion in ({"discount": 0.9}, {}):
        for decay in (0, 0.7):
            name = f"TD({decay}), {'discount 0.9' if criterion else 'average reward'}"
            errors = compute_mean_errors(trace_decay=decay, step_size={"power": 0.7}, **criterion)
            rule_axes.loglog(PREDICTION_CHECKPOINTS, errors[0], label=name)
            rows.append([name, *(f"{errors[0, index]:.3f}" for index in (4, 8, 12))])
    for power in (0.3, 0.5, 0.7, 1.0):
        errors = compute_mean_errors(discount=0.9, step_size={"power": power})
        power_axes.loglog(PREDICTION_CHECKPOINTS, errors[0], label=f"n^-{power}")
    _, rho_errors, iterate_errors = compute_mean_errors(rho_step_size=0.01)
    rho_axes.loglog(PREDICTION_CHECKPOINTS, iterate_errors, label="the iterate")
    rho_axes.loglog(PREDICTION_CHECKPOINTS, rho_errors, label="its average, as reported")
    titles = (
        "error of values, step n^-0.7",
        "the same by power; TD(0), discount 0.9",
        "error of rho, step 0.01",
    )
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set(title=title, xlabel="steps")
        axes.legend()
    figure.savefig(IMAGE_DIRECTORY / "prediction.png", dpi=80)
    return Table(["rule", "10,000 steps", "100,000", "1,000,000"], rows)


def _run_cart_pole(algorithm, settings, seed):
    simulation = train_in_simulation(
        algorithm, "CartPole-v1", 0, seed, state=CART_POLE_FIELDS, **settings
    )
    return collect_returns(simulation, max_steps=500_000 if settings else 200_000)


def measure_pole():
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    learners = {"actor-critic": {"discount": 0.99}, "reinforce": {}, "random": {}}
    rows = []
    for color_index, (name, settings) in enumerate(learners.items()):
        runs = run_in_parallel(_run_cart_pole, [(name, settings, seed) for seed in range(5)])
        curves = [np.convolve(returns, np.ones(100) / 100, "valid") for returns in runs]
        for returns, curve in zip(runs, curves, strict=True):
            axes.plot(np.cumsum(returns)[99:], curve, f"C{color_index}", linewidth=1)
        axes.plot([], f"C{color_index}", label=name)
        best_means = " ".join(f"{max(curve):.0f}" for curve in curves)
        final_means = " ".join(f"{curve[-1]:.0f}" for curve in curves)
        rows.append([name, best_means, final_means])
    axes.set(xlabel="steps", title="CartPole-v1: mean return of the last 100 episodes, 5 seeds")
    axes.legend()
    figure.savefig(IMAGE_DIRECTORY / "cartpole.png", dpi=90)
    return Table(["learner", "best mean of 100 episodes", "the last 100"], rows)


if __name__ == "__main__":
    run_parts(
        [
            measure_defaults,
            measure_access_control,
            measure_printer_mail,
            measure_cliff,
            measure_taxi,
            measure_prediction,
            measure_pole,
        ]
    )
