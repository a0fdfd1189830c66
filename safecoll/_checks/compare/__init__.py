"""Compares calls with those of ranks that the board cannot see."""
