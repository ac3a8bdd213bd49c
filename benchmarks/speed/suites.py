"""The combinations of agent and recording whose throughput is measured."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from support.workloads import (
    make_reading_settings,
    make_tabular_settings,
    record_access_control,
    record_random_mdp,
    record_random_policy,
    record_readings,
    record_with_durations,
    record_with_episodes,
    record_with_masks,
)

MAIN_ALGORITHMS = ("r-learning", "differential-q", "q-learning", "model-based")
OTHER_ALGORITHMS = ("sarsa", "td", "actor-critic", "reinforce")


class Workload(NamedTuple):
    label: str
    settings: dict
    record_columns: Callable[[], dict]  # returns the arguments of `observe_many`
    target_speedup: int  # over the reference service


WORKLOADS = [
    *(
        Workload(f"`{name}`", make_tabular_settings(name), record_access_control, target_speedup)
        for names, target_speedup in ((MAIN_ALGORITHMS, 150), (OTHER_ALGORITHMS, 100))
        for name in names
    ),
    *(
        Workload(
            f"`{name}`, 20,000 states",
            make_tabular_settings(name, 20_000, 3),
            partial(record_random_mdp, 20_000, 3),
            target_speedup=150,
        )
        for name in ("r-learning", "q-learning", "model-based")
    ),
    *(
        Workload(f"`{name}`, {feature}", make_tabular_settings(name, 300, 5), record_columns, 100)
        for feature, record_columns, names in (
            ("masks", record_with_masks, ("differential-q", "model-based")),
            ("durations", record_with_durations, ("r-learning", "q-learning", "model-based")),
            ("episodes", record_with_episodes, ("differential-q", "reinforce")),
        )
        for name in names
    ),
    *(
        Workload(
            f"`{name}`, traces",
            make_tabular_settings(name, trace_decay=0.8),
            record_access_control,
            target_speedup=100,
        )
        for name in ("sarsa", "actor-critic")
    ),
    *(
        Workload(
            f"`{name}`, tiles over four readings", make_reading_settings(name), record_readings, 40
        )
        for name in ("q-learning", "sarsa", "actor-critic")
    ),
    Workload(
        "`model-based`, four raw readings",
        make_reading_settings("model-based"),
        record_readings,
        40,
    ),
]

# These workloads were not used for profiling.
HELD_OUT_WORKLOADS = [
    Workload(
        f"`{name}`, `{env}`",
        {"algorithm": name, "env": env},
        partial(record_random_policy, env),
        target_speedup,
    )
    for env, target_speedup, names in (
        ("routing", 150, MAIN_ALGORITHMS),
        ("endless-taxi", 150, ("r-learning", "model-based")),
        ("swing-up", 40, ("sarsa", "model-based")),
    )
    for name in names
]
