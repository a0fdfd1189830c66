"""What a group's backend does natively, and the transports that launch calls on it."""
