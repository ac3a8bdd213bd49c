"""The kernel cache, and that clients do not import the compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rhostream_agents

LEARN_SCRIPT = """
import rhostream
from rhostream_agents import jit, reward_statistics
agent = rhostream.make_agent("random", states=1, actions=1)
agent.observe(0, 0, 1, 0)
kernel = reward_statistics._accumulate_rows
print(agent.transitions, len(kernel.stats.cache_hits), jit.CACHE_DIRECTORY)
"""


def run_python(code, **env):
    command = [sys.executable, "-c", code]
    env = os.environ | env
    env.pop("NUMBA_CACHE_DIR", None)
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("has_home", [True, False])
def test_read_only_installation_caches_kernels_elsewhere(tmp_path, has_home):
    """Regular files occupy the cache paths, so even root cannot create the directories."""
    package = shutil.copytree(
        Path(rhostream_agents.__file__).parent,
        tmp_path / "installed/rhostream_agents",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (package / "__pycache__").touch()
    (tmp_path / "temporary").mkdir()
    if has_home:
        (tmp_path / "home").mkdir()
    else:
        (tmp_path / "home").touch()
    directories = {"PYTHONPATH": "installed", "XDG_CACHE_HOME": "home", "TMPDIR": "temporary"}
    env = {name: str(tmp_path / directory) for name, directory in directories.items()}
    cold_output, warm_output = (run_python(LEARN_SCRIPT, **env).split() for _ in range(2))
    assert (cold_output[:2], warm_output[:2]) == (["1", "0"], ["1", "1"])
    assert warm_output[2].startswith(str(tmp_path / ("home" if has_home else "temporary")))


def test_change_to_any_source_file_invalidates_kernel_cache(tmp_path):
    package = shutil.copytree(
        Path(rhostream_agents.__file__).parent,
        tmp_path / "rhostream_agents",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    code = "from rhostream_agents import jit; print(jit.CACHE_DIRECTORY)"
    cache_directory = run_python(code, PYTHONPATH=str(tmp_path))
    assert run_python(code, PYTHONPATH=str(tmp_path)) == cache_directory
    with (package / "error_codes.py").open("a") as module:  # a module without kernels
        module.write("NEW_CONSTANT = 1\n")
    assert run_python(code, PYTHONPATH=str(tmp_path)) != cache_directory


def test_sdk_and_client_commands_import_neither_numba_nor_scipy(start_service):
    service = start_service(
        '[agents.a]\nstate.x = "reading"\nstate.y = { period = 1, tiles = 2 }\nactions = 2'
    )
    code = f"""
import sys, rhostream, rhostream.cli.main
with rhostream.connect_sync("a", "{service.broker_url}") as agent:
    agent.observe([1, 2], agent.act([1, 2]), 1, [1, 2])
    agent.observe_many([[1, 2]], [0], [1], [[1, 2]])
    agent.decide([1, 2], baseline=0).reward(1)
print(sorted({{"numba", "llvmlite", "scipy", "numpy"}} & sys.modules.keys()))
"""
    assert run_python(code).strip() == "['numpy']"
    service.wait_for_transitions("a", 3)


LIST_NEW_KERNELS_SCRIPT = """
import sys, gc, numba, rhostream
from rhostream_agents.checks import generate_example_transitions, warm_up_kernels
def get_signatures():
    kernels = (x for x in gc.get_objects() if isinstance(x, numba.core.dispatcher.Dispatcher))
    return {(k.py_func.__qualname__, s) for k in kernels for s in k.signatures}
for algorithm in ("model-based", "r-learning", "actor-critic", "reinforce"):
    agent = rhostream.make_agent(algorithm, states=5, actions=3)._agent
    warm_up_kernels(agent.config)
    signatures = get_signatures()
    agent.apply_transitions(generate_example_transitions(5000), is_frozen=False)
    assert signatures
    print(*get_signatures() - signatures)
"""


def test_warm_up_compiles_every_kernel_that_learning_needs():
    assert run_python(LIST_NEW_KERNELS_SCRIPT).strip() == ""


def test_learners_run_with_jit_disabled():
    """Debuggers and coverage tools need this mode."""
    code = """
import rhostream
agent = rhostream.make_agent("actor-critic", states=2, actions=2)
for step in range(100):
    agent.observe(0, agent.act(0), step % 2, 0)
print(agent.transitions)
"""
    assert run_python(code, NUMBA_DISABLE_JIT="1").strip() == "100"
