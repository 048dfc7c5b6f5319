"""The tiered cache as a KV connector. It goes by vLLM's cache layout, whoever's model serves."""
