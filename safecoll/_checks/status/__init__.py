"""The answer of a running job to `safecoll status`."""
