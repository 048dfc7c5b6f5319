"""KDA state and MLA pages in RAM, on disk and on a shared server. A restore is right, or is a miss.

docs/cache.md describes its use, and docs/cache-format.md what it stores.
"""
