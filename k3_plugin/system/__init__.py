"""The machine: its cores, memory and files."""
