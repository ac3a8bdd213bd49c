"""Throughput and latency of every interface. Run: python -m benchmarks.speed [PART ...]

Each figure is compared with a naive implementation that is measured in the same run.
"""

from benchmarks.common import run_parts
from benchmarks.speed import commands, library, service, topics

run_parts([*service.PARTS, *topics.PARTS, *library.PARTS, *commands.PARTS])
