"""One training step: its operations, their costs, their schedule and their memory."""
