"""The thread that runs the checks, and what it knows of this rank."""
