"""The back ends. Each lists what it can run for a problem, and none says what is fastest."""
