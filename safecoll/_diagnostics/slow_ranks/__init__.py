"""The setting `slow_after`: the ranks that a job keeps waiting for."""
