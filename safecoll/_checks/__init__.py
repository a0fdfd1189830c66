"""Finds ranks that disagree, stall or vanish. To the core, all of this is one observer."""
