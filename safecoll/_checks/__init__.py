"""Finds ranks that disagree: intercept, fingerprint, board, watchdog, report."""
