"""Measures whether a served model recalls details, by their depth, the length and the turn."""
