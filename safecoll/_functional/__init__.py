"""The parts of `safecoll.functional`."""
