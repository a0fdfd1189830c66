"""Finds ranks that disagree: record the evidence, detect a fault in it, and act on the report."""
