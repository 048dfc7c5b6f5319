"""Trains the plugin's own `K3Model` on one CPU core, and writes it in the released format."""
