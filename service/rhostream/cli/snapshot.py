"""`rhostream snapshot`."""

import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from rhostream.cli import options
from rhostream.cli.output import format_number
from rhostream.errors import RhostreamError
from rhostream.protocol.topics import validate_agent_name
from rhostream.storage.locations import get_backup_directory, open_store
lazy from rhostream.storage import agent_files, backups
lazy from rhostream.storage.recovery import UnusableAgentError

app = typer.Typer(no_args_is_help=True, help="Back up agents, and roll them back.")

DirectoryOption = Annotated[
    Path | None,
    options.make_option("folder", "Where copies are; snapshots/ under --data by default.", "DIR"),
]


@app.command("save")
def save_backups(
    agents: Annotated[list[str] | None, typer.Argument(help="All, by default.")] = None,
    data: options.DataLocation = None,
    directory: DirectoryOption = None,
) -> None:
    """Copy agents to files, and print their paths. The service may be running."""
    errors = []
    with closing(open_store(data, create=False)) as store:
        for agent in agents or store.list_agents():
            try:
                with store.open_read_transaction():
                    print(backups.save_backup(store, agent, _get_backup_directory(data, directory)))
            except UnusableAgentError as error:
                errors.append(str(error))
    if errors:
        raise RhostreamError("\n".join(errors))


@app.command("list")
def list_backups(data: options.DataLocation = None, directory: DirectoryOption = None) -> None:
    """List the saved copies."""
    directory = _get_backup_directory(data, directory)
    paths = sorted(directory.glob(f"*{backups.BACKUP_SUFFIX}"))
    if not paths:
        print(f"no snapshots in {directory}")
    for path in paths:
        try:
            header = agent_files.read_header(path)
        except RhostreamError as error:
            print(error)
            continue
        created_at = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(header.time))
        print(
            f"{path}  {created_at}  {header.transition_count:,} transitions  rho "
            f"{format_number(header.rho)}"
        )


@app.command("restore")
def restore_backup(
    file: Annotated[Path, typer.Argument(help="A path, or a file name under --folder.")],
    data: options.DataLocation = None,
    directory: DirectoryOption = None,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="Restore it under another name.")
    ] = None,
) -> None:
    """Roll an agent back to a copy. Stop the service first."""
    directory = _get_backup_directory(data, directory)
    file = directory / file if (directory / file).exists() and not file.exists() else file
    with (
        agent_files.open_agent_file(file, agent and validate_agent_name(agent)) as backup,
        closing(open_store(data)) as store,
    ):
        previous_backup_path = backups.restore_backup(store, backup, directory)
    agent_name = backup.state.settings.name
    print(f"{agent_name} is restored at {backup.header.transition_count:,} transitions")
    if previous_backup_path:
        print(f"what it replaced is kept in {previous_backup_path}")


@app.command("reset")
def reset_agent(
    agent: str, data: options.DataLocation = None, directory: DirectoryOption = None
) -> None:
    """Let an agent start afresh, keeping a copy. Stop the service first."""
    with closing(open_store(data, create=False)) as store:
        backup_path = backups.reset_agent(store, agent, _get_backup_directory(data, directory))
    print(f"{agent} starts afresh; what it had learned is kept in {backup_path}")


def _get_backup_directory(data_location: str | None, directory: Path | None) -> Path:
    return directory or get_backup_directory(data_location)
