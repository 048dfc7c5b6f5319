"""Deals with the operating system: cores, memory, forking and private files."""
