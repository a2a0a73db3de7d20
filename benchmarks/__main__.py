"""Time layers and whole models on this machine's GPU or CPU, save the rows, and redraw the docs' tables from them."""

import sys

from benchmarks import STARTED, runner

if __name__ == "__main__":
    sys.exit(runner.main(runner.BENCHMARK, __doc__, started=STARTED))
