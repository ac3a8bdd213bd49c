"""Several instances that share agents through PostgreSQL."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest

import rhostream
from rhostream.storage.locations import open_store
from rhostream.storage.store import Append, Checkpoint, Row, StoreError
from support.servers import TABULAR_SETTINGS, PgBouncer, RabbitMq, wait_until
from support.streams import assert_report_matches, generate_random_columns, train_on_columns

AGENTS = [f"a{index}" for index in range(12)]
ROWS_PER_FAULT = 3000


def test_shares_are_even_and_an_instance_may_be_a_standby(postgres):
    with ExitStack() as stack:
        stores = []
        for expected_sizes in ([4], [2, 2], [1, 1, 2], [1, 1, 1, 1], [0, 1, 1, 1, 1]):
            stores.append(stack.enter_context(closing(open_store(postgres.url))))
            for _ in range(3):
                shares = [store.balance_agents(AGENTS[:4]) for store in stores]
                for store, share in zip(stores, shares, strict=True):
                    for agent in set(AGENTS[:4]) - share:
                        store.release_agent(agent)
            assert sorted(map(len, shares)) == expected_sizes
            assert set().union(*shares) == set(AGENTS[:4])


def test_an_instance_that_lost_its_lock_cannot_commit(postgres):
    with (
        closing(open_store(postgres.url)) as old_store,
        closing(open_store(postgres.url)) as new_store,
    ):
        assert old_store.balance_agents(["a"]) == {"a"}
        old_store.commit_writes([Checkpoint("a", [b"shared"], 0)])
        with psycopg.connect(postgres.url) as admin:
            admin.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'"
            )
        assert new_store.balance_agents(["a"]) == {"a"}
        for attempt in range(3):
            with pytest.raises(StoreError):
                old_store.commit_writes([Append("a", Row(1, b"stale"))])
            if attempt == 0:
                with pytest.raises(StoreError, match="lost the connection"):
                    old_store.balance_agents(["a"])
            else:
                assert old_store.balance_agents(["a"]) == set()
        assert [*new_store.read_snapshot_rows("a"), *new_store.read_log_rows("a", 0)] == [
            (0, b"shared")
        ]


def test_a_reload_during_a_database_outage_does_not_hang(start_service, mosquitto, postgres):
    service = start_service(TABULAR_SETTINGS, mosquitto.url, data=postgres.url)
    service.config_path.write_text(TABULAR_SETTINGS + 'mode = "frozen"')
    postgres.kill()
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in service.log or "refused" in service.log)
    postgres.start()
    wait_until(service.is_ready)
    assert service.get_report("plain")["mode"] == (
        "frozen" if "reloaded" in service.log else "live"
    )


@pytest.mark.parametrize(
    "broker_kind", ["mosquitto", pytest.param("rabbitmq", marks=pytest.mark.rabbitmq)]
)
def test_agents_survive_the_loss_of_instances_and_the_database(
    request, start_server, start_service, postgres, tmp_path, broker_kind
):
    broker = (
        start_server(RabbitMq(tmp_path))
        if broker_kind == "rabbitmq"
        else request.getfixturevalue(broker_kind)
    )
    settings = "".join(TABULAR_SETTINGS.replace("plain", name) for name in AGENTS)
    instances = [start_service(settings, broker.url, data=postgres.url) for _ in range(3)]
    recordings = {
        name: generate_random_columns(6 * ROWS_PER_FAULT, seed) for seed, name in enumerate(AGENTS)
    }

    def count_agents():
        return [sum(bool(instance.get_report(name)) for name in AGENTS) for instance in instances]

    def suspend_instance():
        instances[1].process.send_signal(signal.SIGSTOP)

    def restart_database():
        postgres.kill()
        postgres.start()

    wait_until(lambda: count_agents() == [4, 4, 4])
    faults = {
        "nothing": lambda: None,
        "SIGKILL": instances[0].kill,
        "SIGSTOP": suspend_instance,
        "SIGCONT": lambda: instances[1].process.send_signal(signal.SIGCONT),
        "database restart": restart_database,
        "an instance joins": lambda: instances[0].start(wait=False),
    }
    with ExitStack() as stack, ThreadPoolExecutor(len(AGENTS)) as pool:
        sources = {
            name: stack.enter_context(rhostream.connect_sync(name, broker.url)) for name in AGENTS
        }
        for index, (name, inject_fault) in enumerate(faults.items()):
            for start in range(index * ROWS_PER_FAULT, (index + 1) * ROWS_PER_FAULT, 100):
                if start % ROWS_PER_FAULT == ROWS_PER_FAULT // 2:
                    start_time = time.monotonic()
                    inject_fault()
                for agent, source in sources.items():
                    source.observe_many(
                        *(column[start : start + 100] for column in recordings[agent])
                    )
            list(pool.map(lambda source: source.flush(), sources.values()))
            print(f"{name}: all agents had caught up after {time.monotonic() - start_time:.1f} s")

    wait_until(lambda: count_agents() == [4, 4, 4])
    for name in AGENTS:
        (owner,) = [
            instance
            for instance in instances
            if instance.get_metric("transitions_total", agent=name) is not None
        ]
        assert_report_matches(owner.get_report(name), train_on_columns(recordings[name]))
    assert "Traceback" not in "".join(instance.log for instance in instances)


def test_two_instances_share_agents_through_pgbouncer(
    start_server, start_service, mosquitto, postgres
):
    pooler = start_server(PgBouncer(postgres, "session"))
    settings = TABULAR_SETTINGS + TABULAR_SETTINGS.replace("plain", "other")
    first, second = (start_service(settings, mosquitto.url, data=pooler.url) for _ in range(2))
    wait_until(
        lambda: (
            [
                len(json.loads(instance.request_path("/api/agents")[1]))
                for instance in (first, second)
            ]
            == [1, 1]
        )
    )
    for name in ("plain", "other"):
        with rhostream.connect_sync(name, mosquitto.url) as agent:
            agent.observe_many(*generate_random_columns(500))
    first.kill()
    for name in ("plain", "other"):
        assert_report_matches(
            second.wait_for_transitions(name, 500), train_on_columns(generate_random_columns(500))
        )


def test_a_commit_that_waits_for_a_standby_is_reported(start_service, mosquitto, postgres):
    def set_synchronous_standby(name):
        with psycopg.connect(postgres.url, autocommit=True) as admin:
            admin.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
            admin.execute("SELECT pg_reload_conf()")

    service = start_service(TABULAR_SETTINGS, mosquitto.url, data=postgres.url)
    with rhostream.connect_sync("plain", mosquitto.url) as agent:
        set_synchronous_standby("absent")
        wait_until(lambda: agent.observe(0, 0, 1, 0) or not service.is_ready())
        assert "synchronous standby" in service.request_path("/readyz")[1]
        assert service.get_metric("store_failing", agent="plain") == 1
        assert agent.unconfirmed > 0
        wait_until(lambda: "has not answered" in service.log)
        set_synchronous_standby("")
    wait_until(service.is_ready)
