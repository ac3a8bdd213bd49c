"""Tests that the examples in the docs run, and that the links resolve."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rhostream.errors import RefusalReason
from rhostream.settings.files import read_settings
from rhostream_envs.loading import make_env
from rhostream_envs.model import model_of
from rhostream_envs.solver import solve
from support.harness import AgentHarness
from support.servers import REPOSITORY_ROOT, find_executable, find_free_port

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def find_code_blocks(language, page):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.M | re.S)


def parametrize_pages(language):
    """Return a decorator that runs a test for each page with code blocks in `language`."""
    pages = [page for page in PAGES if find_code_blocks(language, page)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@parametrize_pages("python")
def test_python_blocks_run(page, start_service):
    env = os.environ | {
        "RHOSTREAM_BROKER": start_service('[agents.queue]\nenv = "access-control"').broker_url
    }
    subprocess.run(
        [sys.executable, "-c", "\n".join(find_code_blocks("python", page))], check=True, env=env
    )


@parametrize_pages("sh")
def test_shell_blocks_run(page, mosquitto, tmp_path):
    env = os.environ | {
        "RHOSTREAM_BROKER": mosquitto.url,
        "RHOSTREAM_HTTP": f"127.0.0.1:{find_free_port()}",
    }
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    setup = f"""trap 'for job in $(jobs -p); do kill $job; done; wait' EXIT
        mosquitto_pub() {{ {find_executable("mosquitto_pub")} -p {mosquitto.port} "$@"; }}"""
    script = "\n".join([setup, *find_code_blocks("sh", page)])
    subprocess.run(["bash", "-ec", script], check=True, env=env, cwd=tmp_path, timeout=120)


@parametrize_pages("toml")
def test_toml_blocks_are_valid_settings(page, tmp_path):
    (tmp_path / "settings.toml").write_text("\n".join(find_code_blocks("toml", page)))
    assert read_settings(tmp_path / "settings.toml")


def test_protocol_examples_match_the_service():
    page = REPOSITORY_ROOT / "docs/protocol.md"
    harness = AgentHarness(env="access-control", states=None, actions=None)
    transition, step, error = map(json.loads, find_code_blocks("json", page))
    assert harness.send_messages(transition) == []
    assert harness.send_messages(step, kind="step")[0]["id"] == step["id"]
    assert error.items() <= harness.send_messages(transition | {"action": "acept"})[0].items()
    assert all(f"`{reason}`" in page.read_text() for reason in RefusalReason)


def test_documented_optima_match_the_solver():
    rows = re.findall(
        r"^\| `([\w-]+)` .* (\d\.\d{6}) \|$",
        (REPOSITORY_ROOT / "docs/simulators.md").read_text(),
        re.M,
    )
    assert len(rows) == 9
    assert rows == [(name, f"{solve(model_of(make_env(name))).optimum:.6f}") for name, _ in rows]


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert anchor in anchors, anchor


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_prose_contains_no_raw_output(page):
    """Output that is aligned with spaces belongs in a code block or a table."""
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)
    assert not re.findall(r"^.*\S {3,}\S.*$", prose, re.M)
