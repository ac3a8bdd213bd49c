"""Lookup of learner classes by name. Each class is imported on first use."""

from importlib.metadata import EntryPoint, entry_points

from rhostream_agents.learner import Learner
from rhostream_agents.settings import SettingError, format_suggestion

ENTRY_POINT_GROUP = "rhostream.agents"
BUILT_IN_LEARNERS = {
    "model-based": "model_based.learner:ModelBased",
    "r-learning": "td.r_learning:RLearning",
    "differential-q": "td.differential_q:DifferentialQ",
    "q-learning": "td.q_learning:QLearning",
    "sarsa": "td.sarsa:Sarsa",
    "td": "td.prediction:Prediction",
    "actor-critic": "policy_gradient.actor_critic:ActorCritic",
    "reinforce": "policy_gradient.reinforce:Reinforce",
    "random": "uniform:Uniform",
}
# For a simulator's undeclared readings, these learners get tiles, and the others get bins.
TILE_CODING_LEARNERS = ("q-learning", "sarsa", "td", "actor-critic", "reinforce", "random")


def load_learner_class(name: str) -> type[Learner]:
    learner_type: type[Learner] = _find_entry_point(name).load()
    if missing_methods := sorted(getattr(learner_type, "__abstractmethods__", ())):
        raise SettingError(
            f"algorithm: the plug-in {name!r} lacks {', '.join(missing_methods)}; "
            "if it was written for rhostream 0.1.0, CHANGELOG.md says how to upgrade it"
        )
    return learner_type


def _find_entry_point(name: str) -> EntryPoint:
    if name in BUILT_IN_LEARNERS:
        return EntryPoint(name, f"rhostream_agents.{BUILT_IN_LEARNERS[name]}", ENTRY_POINT_GROUP)
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        names = [*BUILT_IN_LEARNERS, *sorted(plugins.names)]
        raise SettingError(
            f"algorithm: {name!r} is unknown{format_suggestion(name, names)}; "
            f"choose from {', '.join(names)}"
        )
    return plugins[name]
