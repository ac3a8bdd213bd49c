import asyncio
import signal
import threading

import pytest

import rhostream
from support.servers import QUEUE_SETTINGS, TABULAR_SETTINGS, Mosquitto, wait_until
from support.streams import (
    assert_report_matches,
    convert_to_rows,
    generate_random_columns,
    train_on_columns,
)


async def test_acts_from_a_fresh_policy(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS + "epsilon = 0\n", mosquitto.url)
    async with rhostream.connect("plain", broker=mosquitto.url, source="sim-1") as agent:
        for step in range(5000):
            agent.act(0)
            assert agent.unconfirmed <= 1000
            await agent.observe(step % 44, step // 44 % 2, step // 44 % 2, (step + 1) % 44)
        await agent.flush()
        assert [agent.act(state) for state in range(44)] == [1] * 44
    assert service.wait_for_transitions("plain", 5000)["sources"][0]["name"] == "sim-1"


async def test_single_transition_is_sent_while_the_caller_blocks(start_service, mosquitto):
    service = start_service(QUEUE_SETTINGS, mosquitto.url)
    async with rhostream.connect("queue", mosquitto.url) as agent:
        state = {"free": 3, "priority": 1}
        assert agent.act(state, allowed=["accept"]) == "accept"
        await agent.observe(state, "accept", 2, [2, 0], duration=4)
        assert service.wait_for_transitions("queue", 1)["reward_rate"] == 0.5


def test_invalid_input_raises_immediately_and_leaves_no_gap(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS + "reward_range = [0, 8]\n", mosquitto.url)
    with rhostream.connect_sync("plain", mosquitto.url) as agent:
        with pytest.raises(rhostream.Refusal, match="reward: 9 is outside"):
            agent.observe(0, 0, 9, 0)
        with pytest.raises(rhostream.Refusal, match="'done' is not a known key"):
            agent.observe(0, 0, 1, 0, done=True)
        agent.observe(0, 0, 1, 0)
    assert service.wait_for_transitions("plain", 1)["missing"] == 0
    with pytest.raises(rhostream.RhostreamError, match="inside its `with` block"):
        agent.observe(0, 0, 1, 0)


@pytest.mark.parametrize("source", ["a/b", "#", "+", "", "a\0"])
def test_invalid_source_name_is_rejected(source):
    with pytest.raises(rhostream.RhostreamError, match="source name"):
        rhostream.connect("plain", source=source)


async def test_source_and_service_may_start_before_the_broker(
    start_server, start_service, tmp_path
):
    broker = Mosquitto(tmp_path)

    async def send_transition():
        async with rhostream.connect("plain", broker.url) as agent:
            await agent.observe(0, 0, 1, 0)

    send_task = asyncio.create_task(send_transition())
    service = await asyncio.to_thread(start_service, TABULAR_SETTINGS, broker.url, wait=False)
    await asyncio.to_thread(wait_until, lambda: "refused" in service.request_path("/readyz")[1])
    assert (service.request_path("/readyz")[0], service.request_path("/healthz")[0]) == (503, 200)
    start_server(broker)
    await send_task
    service.wait_for_transitions("plain", 1)
    assert service.log.count("cannot reach the broker") == 1


def test_act_returns_and_observe_blocks_during_an_outage(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    columns = generate_random_columns(5000)
    with rhostream.connect_sync("plain", mosquitto.url, buffer=3000) as agent:
        service.process.send_signal(signal.SIGSTOP)

        def send_transitions():
            for row in convert_to_rows(columns):
                agent.act(row[0])
                agent.observe(*row)

        thread = threading.Thread(target=send_transitions)
        thread.start()
        wait_until(lambda: agent.unconfirmed == 3000)
        assert agent.act(0) in (0, 1)
        assert thread.is_alive()
        service.process.send_signal(signal.SIGCONT)
        thread.join()
    assert_report_matches(service.wait_for_transitions("plain", 5000), train_on_columns(columns))


def test_dropping_is_counted_on_both_sides(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    with rhostream.connect_sync("plain", mosquitto.url, buffer=100, when_full="drop") as agent:
        service.kill()
        agent.observe_many(*generate_random_columns(130))
        agent.observe(0, 0, 1, 0)
        assert (agent.unconfirmed, agent.dropped) == (100, 31)
        service.start()
        agent.flush()
        agent.observe(0, 0, 1, 0)
    assert service.wait_for_transitions("plain", 101)["missing"] == 31


def test_exit_reports_the_unconfirmed_count(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    agent = rhostream.connect_sync("plain", mosquitto.url, timeout=2).__enter__()
    service.kill()
    agent.observe_many(*generate_random_columns(1234))
    with pytest.raises(rhostream.NotStored, match="1,234 transitions") as error_info:
        agent.__exit__(None, None, None)
    assert error_info.value.count == 1234


def test_a_refused_batch_raises_and_is_not_sent_again(start_service, mosquitto):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    with rhostream.connect_sync("plain", mosquitto.url) as agent:
        service.kill()
        agent.observe_many([0, 1], [0, 0], [1, 100], [1, 0])
        agent.observe(0, 0, 1, 0)
        service.config_path.write_text(TABULAR_SETTINGS + "reward_range = [0, 8]")
        service.start()
        with pytest.raises(rhostream.Refusal, match="refused 2 transitions: reward: 100"):
            agent.flush()
        assert agent.unconfirmed == 0
    assert service.wait_for_transitions("plain", 1)["missing"] == 2


def test_large_table_is_updated_by_changed_rows(start_service, mosquitto, connect_device):
    start_service(TABULAR_SETTINGS.replace("44", "200000") + "epsilon = 0\n", mosquitto.url)
    subscriber = connect_device(mosquitto.port, "rhostream/plain/policy", "rhostream/plain/ack/#")
    with rhostream.connect_sync("plain", mosquitto.url) as agent:
        agent.act(0)
        agent.observe(199_999, 1, 5, 7)
        agent.flush()
        assert {agent.act(199_999) for _ in range(50)} == {1}
    assert max(len(subscriber.receive_message().payload) for _ in range(3)) < 1000
