"""Trains a DSpark draft for the demo model."""
