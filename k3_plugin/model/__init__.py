"""The text model. Kimi Linear is the same code under another config."""
