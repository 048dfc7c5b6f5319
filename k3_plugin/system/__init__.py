"""Deals with the operating system: cores, memory, NUMA nodes, forking and private files."""
