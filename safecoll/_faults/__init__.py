"""Exceptions, the `Report` and its delivery, and how a fault ends a process."""
