"""Speculative decoding with SGLang's n-gram drafts."""
