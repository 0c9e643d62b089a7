"""Runs first in every Python that a test starts."""

import gc

# By default the collector takes a sixth of the time of importing torch and Transformers.
gc.set_threshold(100_000)
