"""Ranks that wait for long, deadlocks, and jobs that have stopped making calls."""
