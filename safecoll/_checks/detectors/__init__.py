"""A file for each kind of fault: a pure function from evidence to a `Report`, or None."""
