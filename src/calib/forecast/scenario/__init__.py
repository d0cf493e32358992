"""A scenario file or a row of a run table in, a resolved plan out."""
