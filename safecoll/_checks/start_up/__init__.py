"""The start-up check, which explains a job that does not start."""
