"""Offers the tiered cache to vLLM as a KV connector, for our model or for vLLM's own."""
