"""What a call leaves behind as evidence, on the caller's own thread."""
