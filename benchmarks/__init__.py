"""The full benchmark: `python -m benchmarks --help`, from the root of a checkout."""
