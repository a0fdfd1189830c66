"""Helpers that keep control flow the same on all ranks."""
