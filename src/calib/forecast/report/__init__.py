"""The figures and warnings of a scenario."""
