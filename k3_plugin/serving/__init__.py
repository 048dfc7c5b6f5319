"""Decides what serves and how, and loads a rank of the model."""
