"""The K3 model, written once for both hosts. Kimi Linear is the same code with another config."""
