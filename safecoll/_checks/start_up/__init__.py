"""The roll call, which explains a job that does not start."""
