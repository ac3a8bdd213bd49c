"""The status page in a real browser, tested on an operator's use cases."""

import re
import shlex
import subprocess
import time
from random import Random

import pytest
from playwright.sync_api import expect, sync_playwright

import rhostream
from support.servers import QUEUE_SETTINGS, TABULAR_SETTINGS, find_executable, wait_until
from support.servers import run_cli as run_cli
from support.streams import generate_random_columns

XSS_PAYLOAD = "<img src=x onerror=alert(1)>"
LONG_LABEL = "hall" * 20
VALID_TRANSITION = [0, 0, 1, 0]
INVALID_TRANSITION = [99, 0, 1, 0]
TWELVE_AGENTS = "".join(TABULAR_SETTINGS.replace("plain", f"a{n}") for n in range(12))
PHONE_VIEWPORT = {"width": 390, "height": 700}


@pytest.fixture
def page():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_executable("chromium"))
        page = browser.new_page(locale="en-GB")
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
        assert errors == []


def open_page(page, service, agent_name=""):
    page.goto(f"http://{service.http_address}/#{agent_name}")


def send_transitions(client, agent, *messages, source="s"):
    for message in messages:
        client.publish_message(f"rhostream/{agent}/transitions/{source}", message)


def has_no_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_page_updates_live_and_escapes_html(page, start_service, connect_device):
    actions = f'actions = ["{XSS_PAYLOAD}", "shut"]'
    service = start_service(
        f'[agents.doors]\n{actions}\nstate."<b>" = ["{XSS_PAYLOAD}", "{LONG_LABEL}"]'
    )
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url))
    open_page(page, service)
    expect(page.locator("[data-agent] .badge")).to_have_text("waiting for transitions")
    expect(page.locator("pre.message")).to_contain_text(XSS_PAYLOAD)
    messages = (
        [XSS_PAYLOAD, XSS_PAYLOAD, 2.5, XSS_PAYLOAD],
        [XSS_PAYLOAD, "<script>", 1, XSS_PAYLOAD],
    )
    send_transitions(connect_device(service.broker_port), "doors", *messages, source=XSS_PAYLOAD)
    expect(page.locator(".policy button").first).to_have_text(XSS_PAYLOAD)
    expect(page.locator(".policy .untried")).to_have_count(1)
    expect(page.locator(".figures strong").first).to_have_text("2.5")
    expect(page.locator(".refusals")).to_contain_text("action: '<script>' is not")
    for selector in (".sources", ".decisions", ".why", ".trouble"):
        expect(page.locator(selector)).to_contain_text(XSS_PAYLOAD)
    assert page.locator("main img, main b, main script").count() == 0
    page.set_viewport_size(PHONE_VIEWPORT)
    wait_until(lambda: has_no_horizontal_overflow(page))
    assert all(url.startswith(f"http://{service.http_address}/") for url in request_urls)


def test_empty_agent_shows_a_working_example_command(page, start_service):
    fields = (
        'state.room = "reading"\nstate."it\'s" = ["$HOME", "b"]\nstate.n = { min = 3, max = 5 }'
    )
    rules = 'actions = ["off", "on"]\nallow.off = "room > 5"\nreward_range = [-9, -2]'
    service = start_service(f"[agents.new]\n{fields}\n{rules}")
    open_page(page, service)
    expect(page.locator("[data-agent=new]")).to_contain_text("Rho is the reward")
    command = page.locator("pre.command").inner_text()
    assert shlex.split(command)[-1] == page.locator("pre.message").inner_text()
    subprocess.run(
        command.replace("mosquitto_pub", find_executable("mosquitto_pub")), shell=True, check=True
    )
    expect(page.locator(".figures strong").first).to_have_text("-2")
    expect(page.locator("pre.command")).to_be_hidden()


def test_state_is_selectable_by_click_keyboard_or_form(page, start_service, connect_device):
    service = start_service(QUEUE_SETTINGS)
    frequent_state = [3, 3]
    accept = [frequent_state, "accept", 8, frequent_state]
    reject = [frequent_state, "reject", 0, frequent_state]
    transitions = [accept, reject] * 20 + [[[4, 3], "reject", 0, frequent_state]]
    send_transitions(connect_device(service.broker_port), "queue", *transitions)
    service.wait_for_transitions("queue", 41)
    open_page(page, service)
    explanation = page.locator(".why")
    rare_state_cell = page.get_by_label("free 4, priority 3: reject, unsure")
    expect(rare_state_cell).to_have_class("unsure")
    expect(explanation).to_contain_text("The learner is unsure of reject")
    page.get_by_label("free 3, priority 3: accept", exact=True).click()
    expect(explanation).to_contain_text("Here it would take accept best")
    expect(explanation.locator("tr").last.locator("td").nth(3)).to_have_text("20")

    page.get_by_role("button", name="all", exact=True).focus()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    expect(rare_state_cell).to_be_focused()
    expect(explanation).to_contain_text("unsure of reject")

    free_input = page.get_by_role("textbox", name="free")
    free_input.fill("eleven")
    free_input.press("Enter")
    expect(explanation).to_contain_text("state.free: 'eleven' is not")
    free_input.fill("9")
    free_input.press("Enter")
    expect(explanation).to_contain_text("nothing to recommend")
    expect(page.locator(".policy [aria-pressed=true]")).to_have_attribute(
        "title", "free 9, priority 3: untried"
    )


def test_guarded_agent_shows_its_advantage_first_and_marks_baseline_overrides(page, start_service):
    service = start_service(
        '[agents.a]\nstates = 2\nactions = ["usual", "new"]\nbaseline = "\'usual\'"'
    )
    with rhostream.connect_sync("a", service.broker_url) as agent:
        while service.get_report("a")["advantage_verdict"] != "better than your rule":
            for state in [0, 1] * 500:
                action = agent.act(state)
                agent.observe(state, action, 1 + (action == "new") * (2 * state - 0.5), 1 - state)
    expected_savings = service.get_report("a")["cumulative_advantage"]
    open_page(page, service)
    verdict, savings = (page.locator(".figures strong").nth(index) for index in (0, 1))
    expect(verdict).to_have_text("Better than your rule")
    assert float(savings.inner_text().replace(",", "")) == pytest.approx(expected_savings, rel=1e-3)
    expect(page.locator(".policy .departs")).to_have_attribute(
        "title", "state 1: new, your rule takes usual"
    )
    expect(page.locator("polyline.baseline").first).to_be_attached()
    expect(page.locator(".decisions")).to_contain_text(re.compile("learner|your rule"))


def test_continuous_state_shows_a_policy_slice_and_the_relevant_fields(page, start_service):
    fields = "".join(f'state.{name} = "reading"\n' for name in ("noise", "hum", "room"))
    service = start_service(f'[agents.a]\nactions = ["off", "on"]\n{fields}')
    rng = Random(0)
    with rhostream.connect_sync("a", service.broker_url) as agent:
        state = [0, 0, 20]
        for _ in range(1000):
            action = int(rng.random() < (0.8 if state[2] < 20 else 0.2))
            next_state = [
                rng.random(),
                rng.random(),
                state[2] + 0.6 * action - 0.3 + rng.gauss(0, 0.05),
            ]
            agent.observe(state, action, -((next_state[2] - 20) ** 2), next_state)
            state = next_state
    service.wait_for_transitions("a", 1000)
    open_page(page, service)
    expect(page.get_by_text("these matter: room. It ignores noise, hum.")).to_be_visible()
    expect(page.locator(".policy caption")).to_have_text("room")
    expect(page.get_by_label(re.compile(r"^room 19\.5, .*: on")).first).to_be_visible()
    page.get_by_label("across").select_option("hum")
    expect(page.locator(".policy caption")).to_have_text("hum")


def test_timeline_persists_across_a_crash_and_shows_the_outage_as_a_gap(
    page, start_service, mosquitto, connect_device
):
    service = start_service(TABULAR_SETTINGS, mosquitto.url)
    client = connect_device(mosquitto.port)
    send_transitions(client, "plain", [0, 0, 3e6, 0], INVALID_TRANSITION)
    first_transition_time = service.wait_for_transitions("plain", 1)["last_transition"]
    open_page(page, service)
    expect(page.locator(".figures")).to_contain_text("1 refused")
    service.kill()
    header = page.locator("#connection")
    expect(header).to_have_text(re.compile(r"does not answer; last update at \d\d:\d\d:\d\d"))
    page.set_viewport_size({"width": 390, "height": 300})
    page.locator(".sources").scroll_into_view_if_needed()
    expect(header).to_be_in_viewport()

    service.start()
    wait_until(lambda: time.time() > first_transition_time + 4)  # a shorter pause is not a gap
    send_transitions(client, "plain", [0, 0, 5e6, 0])
    expect(header).to_have_text("all is well")
    expect(page.locator("polyline.earned")).to_have_count(2)
    expect(page.locator(".decisions tr")).to_have_count(3)
    expect(page.locator(".figures")).to_contain_text(re.compile(r"0 refused since the start on \d"))
    axis_label = page.locator("text.level", has_text="5,000,000")
    assert axis_label.bounding_box()["x"] >= page.locator(".charts").bounding_box()["x"]
    page.get_by_role("button", name="month").click()
    expect(page.locator("text.time").first).to_have_text(re.compile(r"^\d+ [A-Z][a-z]+$"))


def test_unhealthy_agents_are_counted_and_listed_first_on_a_phone(
    page, start_service, mosquitto, connect_device
):
    service = start_service(TWELVE_AGENTS, mosquitto.url)
    client = connect_device(mosquitto.port)
    sequenced_transition = {"state": 0, "action": 0, "reward": 1, "next_state": 0, "run": "r"}
    wait_until(
        lambda: (
            send_transitions(client, "a77", VALID_TRANSITION)
            or service.get_metric("trouble", kind="unknown_agent")
        )
    )
    send_transitions(client, "a7", VALID_TRANSITION, [0, 5, 1, 0], *[INVALID_TRANSITION] * 199)
    send_transitions(
        client, "a9", sequenced_transition | {"seq": 0}, sequenced_transition | {"seq": 500}
    )
    page.set_viewport_size(PHONE_VIEWPORT)
    open_page(page, service, "a7")
    expect(page.locator("#connection")).to_have_text("unknown agent; 2 of 12 agents need attention")
    expect(page.get_by_role("alert")).to_contain_text("'a77' is not served (did you mean 'a7'?)")
    first_row, second_row = (page.locator("#agents tr").nth(index) for index in (1, 2))
    expect(first_row).to_contain_text("a7refusing200 of the last 201 messages were refused")
    expect(second_row).to_contain_text("a9missing499 of the last 501")
    expect(first_row.locator(".cause")).to_be_in_viewport(ratio=1)
    assert has_no_horizontal_overflow(page)
    expect(page.locator(".card .trouble")).to_contain_text("Mend what the source sends")
    expect(page.locator(".refusals td:nth-child(2)")).to_have_text(["199", "1"])

    status_output = run_cli("status", "--http", service.http_address).stdout
    assert re.findall(r"^(a\d+) ", status_output, re.M)[:2] == ["a7", "a9"]
    for text in ("'a77' is not served", "2 of 12 agents need", "200 of the last 201", "Mend what"):
        assert text in status_output
    assert [service.get_metric("health", agent=name) for name in ("a1", "a7")] == [0, 2]

    mosquitto.kill()
    expect(page.locator("#connection")).to_contain_text("broker lost")
    expect(page.locator("#connection")).to_have_class("badge failing")


def test_inputs_show_their_value_and_age_by_the_server_clock(page, start_service, connect_device):
    inputs = 'inputs.room = { topic = "room", valid = [0, 40] }\ninputs.price.topic = "price"'
    rules = 'every = "0.5s"\ncost = "price * room"\nbaseline = "0"'
    service = start_service(f'[agents.a]\nactions = 2\nstate.room = "reading"\n{inputs}\n{rules}')
    client = connect_device(service.broker_port)
    client.publish_message("price", 0.25)
    client.publish_message("room", 21.5)
    page.clock.set_system_time(time.time() + 3 * 86400)
    open_page(page, service)
    expect(page.locator(".inputs tr").nth(1)).to_have_text(
        re.compile(r"room21.5(now|\d+ s ago)room")
    )
    expect(page.locator(".decisions tr").nth(1)).to_have_text(
        re.compile(r"^(now|\d+ s ago)room 21.5")
    )
    client.publish_message("room", -127)
    expect(page.locator(".card .trouble")).to_contain_text("room is -127, outside 0 to 40")


def test_agent_table_preserves_clicks_and_focus_during_updates(page, start_service, connect_device):
    service = start_service(TWELVE_AGENTS)
    client = connect_device(service.broker_port)
    open_page(page, service)
    link = page.get_by_role("link", name="a5", exact=True)
    link.focus()
    send_transitions(client, "a5", INVALID_TRANSITION)
    expect(page.locator("#agents a").first).to_have_text("a5")
    expect(link).to_be_focused()

    link.hover()
    page.mouse.down()
    send_transitions(client, "a1", INVALID_TRANSITION)  # a1 moves to the top after the click
    expect(page.locator("#count")).to_have_text("2 of 12 agents need attention")
    page.mouse.up()
    expect(page.locator("[data-agent=a5]")).to_be_visible()
    expect(page.locator("#agents a").first).to_have_text("a1")

    open_page(page, service, "a55")
    expect(page.locator("#notice")).to_contain_text("There is no agent “a55” here")
    expect(page.locator("[data-agent]")).to_have_count(0)


def test_each_card_has_a_link_and_a_prediction_agent_shows_values(page, start_service):
    service = start_service(
        QUEUE_SETTINGS
        + TABULAR_SETTINGS.replace("r-learning", "td").replace("44", "4")
        + "discount = 0.5"
    )
    with rhostream.connect_sync("plain", service.broker_url) as agent:
        agent.observe_many(*[[0] * 500] * 2, [3] * 500, [0] * 500)
    open_page(page, service)
    page.get_by_role("link", name="plain").click()
    expect(page.locator("[data-agent]")).to_have_count(1)
    expect(page.locator(".policy button").first).to_have_text("6")
    page.get_by_role("link", name="All agents").click()
    expect(page.locator("[data-agent]")).to_have_count(2)


def test_dom_and_responses_stay_small_with_100_agents_and_a_million_states(
    page, start_service, mosquitto
):
    small_agents = "".join(f"[agents.a{n}]\nstates = 3\nactions = 2\n" for n in range(99))
    service = start_service(
        small_agents + "[agents.vast]\nstates = 1000000\nactions = 2\n", mosquitto.url
    )
    with rhostream.connect_sync("vast", mosquitto.url) as agent:
        agent.observe(999_999, 1, 1, 0)
    responses = []
    page.on("response", lambda response: responses.append(response))
    open_page(page, service)
    expect(page.locator("#agents a")).to_have_count(100)
    page.get_by_label("Find an agent").fill("vas")
    page.get_by_role("link", name="vast").click()
    expect(page.locator(".policy button").last).to_have_attribute(
        "title", "state 999999: 1, unsure"
    )
    page.get_by_role("button", name="Lower state").click()
    expect(page.locator(".policy button").last).to_have_attribute("title", "state 999499: untried")
    assert page.locator("*").count() < 1500
    response_sizes = [
        int(response.headers.get("content-length", 0))
        for response in responses
        if "/vast/" in response.url
    ]
    assert 0 < max(response_sizes) < 40_000


def test_agent_that_fails_to_load_is_shown_with_the_running_agents(
    page, start_service, connect_device
):
    service = start_service(TABULAR_SETTINGS + QUEUE_SETTINGS)
    send_transitions(connect_device(service.broker_port), "plain", [43, 0, 1, 0])
    service.stop()
    service.config_path.write_text(TABULAR_SETTINGS.replace("44", "40") + QUEUE_SETTINGS)
    service.start(wait=False)
    wait_until(lambda: service.get_report("queue"))
    open_page(page, service)
    expect(page.locator("[data-agent]").first).to_contain_text("Agent 'plain' must relearn")
    expect(page.locator("[data-agent=queue]")).to_be_visible()


def test_page_reports_failover_and_store_failure(page, start_service, mosquitto, postgres):
    first = start_service(TABULAR_SETTINGS, mosquitto.url, data=postgres.url)
    with rhostream.connect_sync("plain", mosquitto.url) as agent:
        agent.observe_many(*generate_random_columns(500))
    second = start_service(TABULAR_SETTINGS, mosquitto.url, data=postgres.url)
    wait_until(lambda: bool(first.get_report("plain")) != bool(second.get_report("plain")))
    owner, standby = (first, second) if first.get_report("plain") else (second, first)
    open_page(page, standby, "plain")
    header = page.locator("#connection")
    expect(header).to_have_text("standing by")
    expect(page.locator("#notice")).to_contain_text("is not running on this instance")
    owner.kill()
    expect(page.locator(".figures")).to_contain_text("transitions500")
    expect(page.locator("polyline.earned")).to_have_count(1)
    expect(header).to_have_text("all is well")

    postgres.kill()
    expect(header).to_contain_text("store failing")
    expect(page.get_by_role("alert")).to_contain_text("Free or mend the disk or the database")
    assert "Free or mend the disk" in run_cli("status", "--http", standby.http_address).stdout
    assert standby.get_metric("trouble", agent="plain", kind="store_failing") == 1
    postgres.start()
    expect(header).to_have_text("all is well")
    expect(page.locator(".decisions tr")).to_have_count(9)
