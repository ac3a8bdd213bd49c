"""The CLI, with a module per command. Commands only call other packages and print results."""

import os

# More BLAS threads do not speed up planning, and they busy-wait on the cores that message
# processing needs. The variable must be set before NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
