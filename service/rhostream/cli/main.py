"""The `rhostream` command."""

import atexit
import gc
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from rhostream.cli import (
    check,
    compare,
    dashboard,
    demo,
    envs,
    explain,
    history,
    init,
    learner,
    policy,
    replay,
    serve,
    simulate,
    snapshot,
    solve,
    status,
)
from rhostream.errors import RhostreamError
from rhostream_agents.settings import SettingError
from rhostream_envs.errors import EnvError

GC_THRESHOLD = 20_000
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "init": init.print_settings,
    "check": check.check_settings,
    "serve": serve.run_service,
    "simulate": simulate.run_simulation,
    "status": status.print_status,
    "learner": learner.switch_learner,
    "policy": policy.show_policy,
    "explain": explain.explain_action,
    "history": history.print_history,
    "envs": envs.list_envs,
    "solve": solve.solve_env,
    "replay": replay.replay_log,
    "dashboard": dashboard.print_dashboard,
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for name, command in COMMANDS.items():
    app.command(name)(command)
app.command("compare", context_settings={"allow_extra_args": True})(compare.compare_learners)
app.add_typer(snapshot.app, name="snapshot")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(version("rhostream"))
        raise typer.Exit


@app.callback()
def _handle_global_options(
    _: Annotated[
        bool, typer.Option("--version", help="Print it.", callback=_print_version)
    ] = False,
) -> None:
    """Learn to run systems that never stop, from transitions published over MQTT."""


def main() -> None:
    # Collect less often: by default, scanning numba's objects takes a third of a short run.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    try:
        app(prog_name="rhostream")
    except (RhostreamError, EnvError, SettingError) as error:
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
