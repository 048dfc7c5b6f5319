"""Offers the tiered cache to SGLang as a HiCache backend, for our model or for SGLang's own."""
