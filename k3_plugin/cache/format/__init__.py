"""What the cache stores, and under which keys. docs/cache-format.md is its specification."""
