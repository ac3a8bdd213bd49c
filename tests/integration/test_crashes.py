"""Exactly-once learning while real processes are killed in the middle of a stream."""

import asyncio
import resource
import threading

import psutil
import pytest

import rhostream
from support.servers import QUEUE_SETTINGS, TABULAR_SETTINGS, wait_until
from support.streams import (
    assert_report_matches,
    convert_to_rows,
    generate_random_columns,
    train_on_columns,
)


@pytest.mark.parametrize("is_embedded", [False, True])
def test_a_recording_survives_kills_bit_for_bit(request, start_service, is_embedded):
    broker = None if is_embedded else request.getfixturevalue("mosquitto")
    service = start_service(TABULAR_SETTINGS, broker and broker.url)
    columns = generate_random_columns(120_000)
    with rhostream.connect_sync("plain", service.broker_url, buffer=20_000) as agent:
        for round_index, start in enumerate(range(0, 120_000, 30_000)):
            for row in convert_to_rows([column[start : start + 30_000] for column in columns]):
                agent.observe(*row)
            if round_index % 2 == 0:
                service.kill()
                service.start(wait=False)
            elif is_embedded:
                psutil.Process(service.process.pid).children()[0].kill()
            else:
                broker.kill()
                broker.start()
    assert_report_matches(service.wait_for_transitions("plain", 120_000), train_on_columns(columns))


async def test_fifty_sources_are_counted_exactly(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)

    async def send_transitions(source_index):
        async with rhostream.connect("plain", mosquitto.url, timeout=60) as agent:
            for batch_index in range(20):
                await agent.observe_many(
                    *generate_random_columns(100, seed=source_index * 20 + batch_index)
                )
                await agent.flush()

    sources = asyncio.gather(*map(send_transitions, range(50)))
    await asyncio.to_thread(wait_until, lambda: service.get_report("plain")["transitions"] > 20_000)
    service.kill()
    service.start(wait=False)
    await sources
    assert service.wait_for_transitions("plain", 100_000)["missing"] == 0


def test_numbered_plain_publishers_are_learned_exactly_once(
    start_service, mosquitto, connect_device
):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    columns = generate_random_columns(2400)
    publisher = connect_device(mosquitto.port)
    keys = ("state", "action", "reward", "next_state")
    for seq, row in enumerate(convert_to_rows(columns)):
        message = dict(zip(keys, row, strict=True)) | {"run": "boot-1", "seq": seq}
        publisher.publish_message("rhostream/plain/transitions/pump", message, wait=seq % 100 == 99)
        if seq % 800 == 350:
            service.kill()
        elif seq % 800 == 799:
            service.start()
            service.wait_for_transitions("plain", seq + 1)
    assert_report_matches(service.wait_for_transitions("plain", 2400), train_on_columns(columns))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk_stops_acknowledgements_until_space_is_available(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    columns = generate_random_columns(100_000)
    _, hard_limit = resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (500_000, hard_limit))
    with rhostream.connect_sync("plain", mosquitto.url) as agent:
        agent.observe_many(*columns)
        wait_until(lambda: "the store at" in service.request_path("/readyz")[1])
        assert service.request_path("/readyz")[0] == 503
        stored_count = service.get_report("plain")["transitions"]
        assert 100_000 - agent.unconfirmed <= stored_count < 100_000
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (hard_limit, hard_limit))
    assert service.is_ready()
    service.kill()
    assert_report_matches(
        service.start().wait_for_transitions("plain", 100_000), train_on_columns(columns)
    )


def test_a_flood_starves_no_other_agent_and_memory_stays_bounded(
    start_service, mosquitto, connect_device
):
    service = start_service(TABULAR_SETTINGS + QUEUE_SETTINGS, mosquitto.url)
    publisher = connect_device(mosquitto.port)
    stop_event = threading.Event()
    malformed_payload = b"[" + b"[0]," * 60_000 + b"0]"

    def send_flood():
        for _ in range(20_000):
            publisher.publish_message("rhostream/plain/transitions/noisy", malformed_payload, qos=0)
            if stop_event.is_set():
                return

    thread = threading.Thread(target=send_flood)
    thread.start()
    try:
        wait_until(
            lambda: service.get_metric("rejected_total", agent="plain", reason="malformed") > 60
        )
        with rhostream.connect_sync("queue", mosquitto.url) as agent:
            agent.observe([0, 0], "reject", 0, [0, 0])
        assert service.get_metric("transitions_total", agent="queue") == 1
        assert psutil.Process(service.process.pid).memory_info().rss < 300e6
    finally:
        stop_event.set()
        thread.join()
