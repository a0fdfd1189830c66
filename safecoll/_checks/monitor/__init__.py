"""The watchdog: one thread that owns all state here, and runs a table of checks."""
