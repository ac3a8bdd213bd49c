"""Resolves an environment name to an instance, and adapts that instance for an agent."""

import difflib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from rhostream_envs.access_control import AccessControl
from rhostream_envs.action_masks import expose_masks, expose_vector_masks
from rhostream_envs.continuing import EndlessTaxi, SwingUp
from rhostream_envs.energy import HomeBattery, House
from rhostream_envs.errors import EnvError
from rhostream_envs.floor_heating import FloorHeating
from rhostream_envs.lost_sales import LostSales
from rhostream_envs.normalization import normalize_outputs
from rhostream_envs.operations import Autoscaling, Battery, Inventory, Maintenance, Routing
from rhostream_envs.queues import Admission, CrissCross, ShortestQueue
from rhostream_envs.rounding import NumericLabels
from rhostream_envs.task import Task
from rhostream_envs.toy_mdps import PrinterMail, RandomMdp, RiverSwim

type Env = gymnasium.Env[Any, Any]

BUILT_IN_ENVS: dict[str, Callable[..., Env]] = {
    "access-control": AccessControl,
    "printer-mail": PrinterMail,
    "river-swim": RiverSwim,
    "inventory": Inventory,
    "maintenance": Maintenance,
    "routing": Routing,
    "battery": Battery,
    "autoscaling": Autoscaling,
    "random-mdp": RandomMdp,
    "lost-sales": LostSales,
    "admission": Admission,
    "criss-cross": CrissCross,
    "shortest-queue": ShortestQueue,
    "endless-taxi": EndlessTaxi,
    "swing-up": SwingUp,
    "house": House,
    "floor-heating": FloorHeating,
    "home-battery": HomeBattery,
}


def make_env(name: str, /, **arguments: Any) -> Env:
    """Load a built-in name, a plug-in's name, a Gymnasium id, `module:Class` or `file.py:Class`.

    With `num_envs`, a Gymnasium id resolves to its vector environment.
    """
    try:
        env = _resolve_factory(name)(**arguments)
    except EnvError:
        raise
    except Exception as error:  # user code may raise any exception
        raise EnvError(f"cannot load {name}: {type(error).__name__}: {error}") from error
    if isinstance(env, VectorEnv):
        expose_vector_masks(env)
        return VectorEnvAdapter(env)
    if not isinstance(env, gymnasium.Env):
        raise EnvError(f"{name} is not a gymnasium.Env")
    if type(env).step is not Task.step or type(env).reset is not Task.reset:
        normalize_outputs(env)
    expose_masks(env)
    has_labels = env.has_wrapper_attr("action_labels") and not isinstance(env.unwrapped, Task)
    return ActionLabelWrapper(env) if has_labels else env


class VectorEnvAdapter(gymnasium.Env[Any, Any]):
    """Holds a vector environment, and exposes the spaces and labels of one sub-environment."""

    def __init__(self, vector: VectorEnv[Any, Any, Any]) -> None:
        self.vector_env = vector
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        base_env: Any = vector.unwrapped
        for name in ("action_labels", "state_names", "state_labels", "state_fields"):
            if hasattr(base_env, "call") and base_env.call("has_wrapper_attr", name)[0]:
                setattr(self, name, base_env.get_attr(name)[0])
            elif hasattr(base_env, name):
                setattr(self, name, getattr(base_env, name))

    def close(self) -> None:
        self.vector_env.close()


class ActionLabelWrapper(gymnasium.ActionWrapper[Any, Any, Any]):
    """Converts an agent's action label to the index that a Gymnasium environment expects.

    If all labels are strings, an index is also accepted.
    """

    def action(self, action: Any) -> Any:
        labels = list(self.env.get_wrapper_attr("action_labels"))
        if not isinstance(action, str) and all(isinstance(label, str) for label in labels):
            return action
        index = (
            labels.index(action) if action in labels else NumericLabels(labels).find_index(action)
        )
        if index is None:
            raise EnvError(f"the action {action!r} is not one of {labels}")
        return index + int(getattr(self.action_space, "start", 0))


def unwrap_action_labels(env: Env) -> Env:
    """Return `env` without its `ActionLabelWrapper`, so that `step` takes action indices."""
    return env.env if isinstance(env, ActionLabelWrapper) else env


def find_plugins() -> dict[str, str]:
    """Return the `module:attribute` target of each installed plug-in, by name."""
    return {plugin.name: plugin.value for plugin in entry_points(group="rhostream.envs")}


def _resolve_factory(name: str) -> Callable[..., Any]:
    if name in BUILT_IN_ENVS:
        return BUILT_IN_ENVS[name]
    location, separator, attribute = find_plugins().get(name, name).rpartition(":")
    if separator:
        module = (
            _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
        )
        if hasattr(module, attribute):
            factory: Callable[..., Any] = getattr(module, attribute)
            return factory
    # Importing a module may have registered the id that follows the colon.
    if attribute in gymnasium.registry:
        return partial(_make_gymnasium_env, attribute)
    candidates = (
        dir(module) if separator else [*BUILT_IN_ENVS, *find_plugins(), *gymnasium.registry]
    )
    matches = difflib.get_close_matches(attribute, candidates, n=1)
    hint = f" (did you mean {matches[0]!r}?)" if matches else ""
    if separator:
        raise EnvError(f"{location} has no {attribute!r}{hint}")
    if name.endswith(".py"):
        raise EnvError(f"name the class too, as in {name}:Class")
    raise EnvError(f"there is no environment {name!r}{hint}; `rhostream envs` lists them")


def _make_gymnasium_env(name: str, /, **arguments: Any) -> Any:
    return (gymnasium.make_vec if "num_envs" in arguments else gymnasium.make)(name, **arguments)


def _import_module(name: str) -> Any:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that it shadows no installed package
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"rhostream_plug_in_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise EnvError(f"there is no file {path}")
    if str(path.resolve().parent) not in sys.path:
        sys.path.append(str(path.resolve().parent))  # so that it can import sibling modules
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
