"""Ranks that have ended while others still need them, and torch's own timeouts."""
