"""Says from a config alone what a deployment needs, and whether it fits."""
