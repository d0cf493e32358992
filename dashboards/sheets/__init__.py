"""The order of changes."""
