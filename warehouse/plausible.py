"""The times that can be real. Readers leave out the rest, and so do fits and drift: an older warehouse may hold any."""

PLAUSIBLE_TIME_US = (1e-3, 1e11)  # of one call: from a nanosecond to a day
PLAUSIBLE_RESULTS = (1e-9, 1e13)  # of a run, in any unit: only so that what is worked out from them stays finite
