"""A change that is meant to alter no behaviour must reproduce the recorded runs, bit for bit."""

import json

import pytest

from support.golden_runs import RECORD_PATH, RUNS, execute_run, get_platform_checksum

EXPECTED = json.loads(RECORD_PATH.read_text())


@pytest.mark.parametrize("name", RUNS)
def test_run_matches_record(name):
    if get_platform_checksum() != EXPECTED["platform"]:
        pytest.skip("this CPU or BLAS rounds differently from the one that recorded the runs")
    assert execute_run(name) == EXPECTED[name]
