"""A store in PostgreSQL, which several instances share.

An agent belongs to the session that holds its advisory lock, and that same session does all its
writes. So an instance that has lost the lock has also lost the means to commit.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from rhostream.storage.checksums import CorruptDataError
from rhostream.storage.store import Store, StoreError, build_corrupt_store_error

SESSION_TIMEOUT_SECONDS = 6  # ending an idle session releases its locks
_CONNECTION_DEFAULTS = {
    "connect_timeout": 3,
    "tcp_user_timeout": 5000,
    "application_name": "rhostream",
}

# pg_locks shows a 64-bit key in two halves.
_SELECT_MEMBERS_SQL = """
    WITH locks AS (
        SELECT pid, mode, classid::bigint << 32 | objid::bigint AS key FROM pg_locks
        WHERE locktype = 'advisory' AND granted
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
    SELECT pid FROM locks AS member WHERE key = ?
    ORDER BY (SELECT count(*) FROM locks WHERE pid = member.pid) DESC, pid"""
# Terminates sessions that are paused within a statement, to which no idle timeout applies.
_TERMINATE_STALLED_SQL = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = ANY(?) AND wait_event_type = 'Client' AND pid <> pg_backend_pid()
      AND state_change < clock_timestamp() - interval '{SESSION_TIMEOUT_SECONDS} s'"""
_SELECT_SIZE_SQL = (
    "SELECT pg_total_relation_size('rhostream_log') + pg_total_relation_size('rhostream_snapshots')"
)


class PostgresStore(Store):
    driver_errors = (psycopg.Error,)
    begin_read_sql = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    stall_hint = "it may be waiting for a synchronous standby, or for a lock"
    _connection: psycopg.Connection[Any]
    _group_key: int | None  # identifies the lock that instances with the same agents share
    _locked_agents: set[str]  # replaced and never mutated, because other threads read it

    def __init__(self, url: str, create: bool) -> None:
        super().__init__()
        try:
            self._parameters: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:  # its message would repeat the URL, including its password
            raise StoreError("--data: specify postgresql://USER@HOST:PORT/DATABASE") from None
        self._size_bytes = 0
        self._open_connection()
        try:
            with self._open_transaction("BEGIN"):
                self.execute_sql(
                    "SELECT pg_advisory_xact_lock(?)", [self._compute_lock_key("all", "tables")]
                )
                if self.execute_sql("SELECT to_regclass('rhostream_format')").fetchone()[0] is None:
                    if not create:
                        raise StoreError(f"there is no store in {self}")
                    self._create_tables("BYTEA")
                    # Disable compression: it saves little, and more than doubles the commit time.
                    for table in ("rhostream_log", "rhostream_snapshots"):
                        self.execute_sql(f"ALTER TABLE {table} ALTER data SET STORAGE EXTERNAL")
                self._check_format_version()
        except CorruptDataError as error:
            raise build_corrupt_store_error(self, error) from None

    def __str__(self) -> str:
        host, port, name = (self._parameters.get(key, "") for key in ("host", "port", "dbname"))
        return f"postgresql://{host}{f':{port}' if port else ''}/{name}"

    def execute_sql(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        return self._connection.execute(
            sql.replace("?", "%s"), parameters or None, binary=bool(parameters)
        )

    def claim_agents(self, agents: Sequence[str]) -> None:
        with self._open_transaction("BEGIN"):
            unavailable = [agent for agent in agents if not self._try_lock_agent(agent)]
        if unavailable:
            raise StoreError(
                f"a running rhostream has {unavailable[0]!r} in {self}; stop its instances"
            )

    def balance_agents(self, agents: Sequence[str]) -> set[str]:
        if self._connection.closed:
            if self._locked_agents:  # the caller must stop these before it gets new agents
                self._locked_agents = set()
                raise StoreError(f"lost the connection to {self}")
            self._open_connection()
        with self._open_transaction("BEGIN"):
            self._join_group(self._compute_lock_key(*sorted(agents), "instances"))
            member_pids = [
                pid for (pid,) in self.execute_sql(_SELECT_MEMBERS_SQL, [self._group_key])
            ]
            # Query the pid, because a pooler reports a fake pid when a client connects.
            (backend_pid,) = self.execute_sql("SELECT pg_backend_pid()").fetchone()
            if backend_pid not in member_pids:
                self._connection.close()
                raise StoreError(f"{self} changes sessions; a pooler must be in session mode")
            self.execute_sql(_TERMINATE_STALLED_SQL, [member_pids])
            base_quota, remainder = divmod(len(agents), len(member_pids))
            quota = base_quota + (member_pids.index(backend_pid) < remainder)
            owned_agents = sorted(self._locked_agents.intersection(agents))[:quota]
            for agent in agents:
                if (
                    len(owned_agents) < quota
                    and agent not in self._locked_agents
                    and self._try_lock_agent(agent)
                ):
                    owned_agents.append(agent)
            (self._size_bytes,) = self.execute_sql(_SELECT_SIZE_SQL).fetchone()
        return set(owned_agents)

    def leave_group(self) -> bool:
        # Leave before counting, so that two instances that stop together do not count each other.
        with self._open_transaction("BEGIN"):
            self.execute_sql("SELECT pg_advisory_unlock_shared(?)", [self._group_key])
            group_key = self._group_key
            self._group_key = None
            return self.execute_sql(_SELECT_MEMBERS_SQL, [group_key]).fetchone() is not None

    def is_owner(self, agent: str) -> bool:
        return agent in self._locked_agents and not self._connection.closed

    def confirm_ownership(self, agent: str) -> None:
        with self._open_transaction("BEGIN"):
            self.ensure_writable([agent])

    def release_agent(self, agent: str) -> None:
        if agent in self._locked_agents:
            with self._open_transaction("BEGIN"):
                self.execute_sql("SELECT pg_advisory_unlock(?)", [self._compute_lock_key(agent)])
            self._locked_agents = self._locked_agents - {agent}

    def ensure_writable(self, agents: Sequence[str]) -> None:
        if not all(map(self.is_owner, agents)):
            raise StoreError(f"lost the connection to {self}, and with it the agent")

    def get_size_bytes(self) -> int:
        return self._size_bytes

    def close(self) -> None:
        self._connection.close()

    def _open_connection(self) -> None:
        self._locked_agents = set()
        self._group_key = None
        try:
            self._connection = psycopg.connect(autocommit=True, **self._parameters)
            (self._schema,) = self.execute_sql("SELECT current_schema()").fetchone()
            if self.execute_sql("SHOW synchronous_commit").fetchone()[0] == "off":
                self.execute_sql("SET synchronous_commit = on")
        except psycopg.Error as error:
            raise StoreError(f"cannot reach {self}: {str(error).splitlines()[0]}") from None

    def _join_group(self, group_key: int) -> None:
        """Take the shared lock by which instances with the same agents count each other."""
        if group_key == self._group_key:
            return
        for setting in ("idle_session_timeout", "idle_in_transaction_session_timeout"):
            self.execute_sql(f"SET {setting} = '{SESSION_TIMEOUT_SECONDS}s'")
        if self._group_key is not None:
            self.execute_sql("SELECT pg_advisory_unlock_shared(?)", [self._group_key])
        self.execute_sql("SELECT pg_advisory_lock_shared(?)", [group_key])
        self._group_key = group_key

    def _try_lock_agent(self, agent: str) -> bool:
        (is_locked,) = self.execute_sql(
            "SELECT pg_try_advisory_lock(?)", [self._compute_lock_key(agent)]
        ).fetchone()
        if is_locked:
            self._locked_agents = self._locked_agents | {agent}
        return bool(is_locked)

    def _compute_lock_key(self, *names: str) -> int:
        text = "/".join(["rhostream", str(self._schema), str(len(names)), *names])
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
