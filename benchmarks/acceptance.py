"""Check and time the whole of fusedact on this machine's GPU. A second call with the same folder carries on."""

import sys

from benchmarks import STARTED, runner

if __name__ == "__main__":
    sys.exit(runner.main(runner.ACCEPTANCE, __doc__, started=STARTED))
