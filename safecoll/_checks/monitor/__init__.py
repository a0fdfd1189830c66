"""The watchdog, how watchdogs talk, and what is done about a report."""
