"""Moves records between a host's memory and the tiers, off the forward pass."""
