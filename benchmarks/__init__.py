"""The benchmarks that produce the tables and plots in the docs."""

import os
import sys
from pathlib import Path

# Set before NumPy is imported, because each worker process has one core.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# The benchmarks share their support modules with the tests.
sys.path.append(str(Path(__file__).parent.parent / "tests"))
