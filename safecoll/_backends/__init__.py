"""What a group can do, and the calls into it."""
