"""Which route a call takes, and why."""
