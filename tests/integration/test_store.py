"""The SQLite and PostgreSQL stores, group commit, and backups from the command line."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import rhostream as sdk
from rhostream.storage.committer import Committer
from rhostream.storage.encoding import SnapshotParts
from rhostream.storage.locations import open_store
from rhostream.storage.recovery import LogTail, recover_agent
from rhostream.storage.store import Append, Checkpoint, Row, StoreError
from rhostream.storage.write_ahead_log import WriteAheadLog
from support.harness import AgentHarness
from support.servers import TABULAR_SETTINGS, get_error_line, run_cli, wait_until
from support.streams import assert_report_matches, generate_random_columns, train_on_columns


@pytest.fixture
def killed_service(start_service, mosquitto):
    """A killed service whose data holds a snapshot and a log."""
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    with sdk.connect_sync("plain", mosquitto.url) as agent:
        agent.observe_many(*generate_random_columns(30_000))
    service.kill()
    return service


def get_startup_error(service):
    """Return the error with which `service` fails to start, which must not change its store."""

    def read_database_files():
        files = service.data_location.glob("*.db*")
        return {f.name: f.read_bytes() for f in files if f.stat().st_size and f.suffix != ".db-shm"}

    original_files = read_database_files()
    message = get_error_line(run_cli(*service.arguments))
    assert read_database_files() == original_files
    return message


def read_agent_rows(store, agent):
    rows = store.read_snapshot_rows(agent), store.read_log_rows(agent, 0)
    return tuple([row.data for row in table] for table in rows)


def execute_sql(service, sql):
    with closing(
        sqlite3.connect(service.data_location / "rhostream.db", isolation_level=None)
    ) as connection:
        connection.execute(sql)


@pytest.fixture(params=["sqlite", "postgres"])
def store_location(request, tmp_path):
    """The value of --data, for each kind of store."""
    return request.getfixturevalue("postgres").url if request.param == "postgres" else str(tmp_path)


def test_a_write_is_atomic_and_durable(store_location):
    with closing(open_store(store_location)) as store:
        store.claim_agents(["a"])
        store.commit_writes([Checkpoint("a", [b"first"], 0)])
        with pytest.raises(StoreError):
            store.commit_writes([Append("a", Row(1, b"one")), Append("a", Row(2, None))])
    with closing(open_store(store_location, create=False)) as store:
        assert read_agent_rows(store, "a") == ([b"first"], [])


def test_a_second_writer_is_rejected(store_location):
    with (
        closing(open_store(store_location)) as first,
        closing(open_store(store_location)) as second,
    ):
        first.claim_agents(["a"])
        with pytest.raises(StoreError, match="a running rhostream"):
            second.claim_agents(["a"])


def test_a_gap_in_the_log_and_a_newer_format_are_detected(store_location):
    with closing(open_store(store_location)) as store:
        store.claim_agents(["a"])
        store.commit_writes(
            [Checkpoint("a", AgentHarness().snapshot_parts, 0), Append("a", Row(2, b"two"))]
        )
        with pytest.raises(StoreError, match="log is missing: expected position 1, found 2"):
            recover_agent(store, "a")
        store.execute_sql("UPDATE rhostream_format SET version = 99")
    with pytest.raises(StoreError, match="has format 99"):
        open_store(store_location)


def test_a_checkpoint_replaces_the_snapshot_and_trims_the_log_and_writes_are_idempotent(
    store_location,
):
    with closing(open_store(store_location)) as store:
        assert store.balance_agents(["a", "b"]) == {"a", "b"}
        store.commit_writes([Checkpoint("a", [b"first"] * 9, 0), Checkpoint("b", [b"other"], 0)])
        store.commit_writes([Append("a", Row(1, b"one")), Append("a", Row(2, b"two"))])
        store.commit_writes([Append("a", Row(2, b"two"))])
        assert read_agent_rows(store, "a") == ([b"first"] * 9, [b"one", b"two"])
        store.commit_writes([Checkpoint("a", [b"second"], 1), Append("a", Row(3, b"three"))])
        assert read_agent_rows(store, "a") == ([b"second"], [b"two", b"three"])
        store.delete_agent("a")
        assert (read_agent_rows(store, "a"), store.list_agents()) == (([], []), ["b"])
        assert store.get_size_bytes() >= 2 * 8192  # a page for each table


def test_incompatible_settings_are_rejected(killed_service):
    killed_service.config_path.write_text(TABULAR_SETTINGS.replace("44", "40"))
    assert "snapshot reset plain" in get_startup_error(killed_service)
    backup_path = run_cli(
        "snapshot", "reset", "plain", "--data", killed_service.data_location
    ).stdout.split()[-1]
    assert killed_service.start().get_report("plain")["transitions"] == 0
    assert (
        f"{backup_path}  "
        in run_cli("snapshot", "list", "--data", killed_service.data_location).stdout
    )


def test_a_new_step_size_applies_only_to_later_transitions(killed_service):
    killed_service.config_path.write_text(TABULAR_SETTINGS + "step_size = 0.5")
    assert_report_matches(
        killed_service.start().get_report("plain"),
        train_on_columns(generate_random_columns(30_000)),
    )


def test_a_newer_format_is_rejected(killed_service):
    execute_sql(killed_service, "UPDATE rhostream_format SET version = 99")
    assert "has format 99" in get_startup_error(killed_service)


@pytest.mark.parametrize(
    "corruption",
    [
        "UPDATE rhostream_log SET data = CAST(data || 'x' AS BLOB) WHERE position = 1",
        "DELETE FROM rhostream_log WHERE position = 1",
        "DELETE FROM rhostream_snapshots",
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: b"not a database" * 100,
    ],
)
def test_a_corrupt_store_is_rejected(killed_service, corruption):
    execute_sql(
        killed_service,
        corruption if isinstance(corruption, str) else "PRAGMA wal_checkpoint(TRUNCATE)",
    )
    if callable(corruption):
        path = killed_service.data_location / "rhostream.db"
        path.write_bytes(corruption(path.read_bytes()))
    assert "is damaged" in get_startup_error(killed_service)


def test_a_running_service_can_be_backed_up_and_rolled_back(killed_service):
    service = killed_service.start()
    data_option = ["--data", service.data_location]
    assert "a running rhostream uses" in get_error_line(run_cli(*service.arguments))
    path = run_cli("snapshot", "save", *data_option).stdout.strip()
    with sdk.connect_sync("plain", service.broker_url) as agent:
        agent.observe_many(*generate_random_columns(500, seed=1))
    assert "stop it" in get_error_line(run_cli("snapshot", "restore", path, *data_option))
    assert service.stop() == 0
    assert run_cli("snapshot", "restore", path, *data_option).returncode == 0
    assert_report_matches(
        service.start().get_report("plain"), train_on_columns(generate_random_columns(30_000))
    )
    listing = run_cli("snapshot", "list", *data_option).stdout
    assert "30,000 transitions" in listing
    assert "30,500 transitions" in listing


def test_a_snapshot_moves_an_agent_to_postgres(killed_service, postgres, start_service):
    path = run_cli(
        "snapshot", "save", "plain", "--data", killed_service.data_location
    ).stdout.strip()
    assert run_cli("snapshot", "restore", path, "--data", postgres.url).returncode == 0
    postgres_service = start_service(
        TABULAR_SETTINGS, killed_service.broker_url, data=postgres.url.replace("@", ":hunter2@")
    )
    assert_report_matches(
        postgres_service.get_report("plain"), train_on_columns(generate_random_columns(30_000))
    )
    postgres.kill()
    wait_until(lambda: "cannot reach" in postgres_service.request_path("/readyz")[1])
    assert postgres_service.get_metric("store_failing", agent="plain") == 1
    assert "hunter2" not in postgres_service.log + postgres_service.request_path("/readyz")[1]


def test_sqlite_flushes_the_drive_cache(tmp_path):
    with closing(open_store(str(tmp_path))) as store:
        store.commit_writes([Checkpoint("a", [b"first"], 0)])
        assert store.execute_sql("PRAGMA synchronous").fetchone() == (2,)  # FULL
        assert store.execute_sql("PRAGMA fullfsync").fetchone() == (1,)


async def test_a_snapshot_that_cannot_be_encoded_fails_alone(tmp_path):
    committer = Committer(store := open_store(str(tmp_path)))
    with store.lock:  # so that all three writes are queued together
        committer.submit_call(int)
        failing_write = committer.submit_write(Checkpoint("a", SnapshotParts(object()), 0))
        valid_writes = [
            committer.submit_write(w)
            for w in (Checkpoint("b", [b"1"], 0), Append("b", Row(1, b"2")))
        ]
    with pytest.raises(TypeError, match="cannot be stored"):
        await failing_write
    await asyncio.gather(*valid_writes)
    assert read_agent_rows(store, "b") == ([b"1"], [b"2"])
    committer.close()


async def test_snapshots_that_are_due_together_are_staggered(tmp_path):
    committer = Committer(store := open_store(str(tmp_path)))
    first, due, overdue = (
        WriteAheadLog(name, committer, print, LogTail(replay_seconds=seconds))
        for name, seconds in (("a", 0.6), ("b", 0.6), ("c", 1.1))
    )
    state = AgentHarness().state
    with store.lock:
        snapshot_task = asyncio.create_task(first.write_snapshot(state))
        await asyncio.sleep(0)
        assert (due.is_snapshot_due(state), overdue.is_snapshot_due(state)) == (False, True)
    await snapshot_task
    assert (first.is_snapshot_due(state), due.is_snapshot_due(state)) == (False, True)
    committer.close()
