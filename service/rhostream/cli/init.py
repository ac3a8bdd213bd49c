"""`rhostream init`."""

from typing import Annotated

from rhostream.cli import options
from rhostream.protocol.topics import derive_agent_name
lazy from rhostream.settings.agents import parse_agent_settings
lazy from rhostream.settings.toml_writer import format_settings
lazy from rhostream_envs.introspection import probe_random_rollout
lazy from rhostream_envs.loading import make_env

# In an episodic simulator, `init` sets a discount for these algorithms. Their default, average
# reward, is uninformative if every step has the same reward.
OPTIONAL_DISCOUNT_ALGORITHMS = ("sarsa", "td", "actor-critic")


def print_settings(
    env: options.EnvName,
    agent: Annotated[str | None, options.make_option("agent", "The agent's name.", "NAME")] = None,
    algorithm: Annotated[
        str | None, options.make_option("algorithm", "The learner.", "NAME")
    ] = None,
    arguments: options.EnvArgs = None,
    ranges: options.Ranges = None,
) -> None:
    """Print settings for a simulator, with its spaces written out."""
    agent_name = agent or derive_agent_name(env).lower()
    settings = options.build_env_settings(agent_name, env, arguments, ranges, algorithm=algorithm)
    simulator = make_env(env, **options.parse_assignments(arguments))
    if algorithm in OPTIONAL_DISCOUNT_ALGORITHMS and probe_random_rollout(simulator)[0]:
        settings = parse_agent_settings(agent_name, settings.values | {"discount": 0.99})
    if simulator.has_wrapper_attr("cost_formula"):
        cost = simulator.get_wrapper_attr("cost_formula")
        settings = parse_agent_settings(agent_name, settings.values | {"cost": cost})
    print(format_settings(settings), end="")
