"""Ranks whose calls differ: how calls are compared across hosts, and what the report says."""
