"""The search for layouts and deployments."""
