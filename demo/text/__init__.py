"""Generates all that the model reads. Nothing here needs torch."""
