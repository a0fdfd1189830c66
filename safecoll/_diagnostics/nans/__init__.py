"""The setting `trace_nans`: which rank first gave a reduction a NaN or an infinity."""
