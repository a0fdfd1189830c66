"""The thin library: safe collectives, which know of the checks only as an `Observer`."""
