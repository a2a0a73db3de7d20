"""The benchmark and the acceptance run: one runner, described in docs/performance.md and docs/acceptance.md."""

import time

STARTED = time.monotonic()  # before torch is imported, which a deadline has to count too
