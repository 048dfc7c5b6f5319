"""The tiered cache as a HiCache backend. It goes by SGLang's pools, whoever's model serves."""
