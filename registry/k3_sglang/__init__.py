"""The entry points that SGLang calls."""
