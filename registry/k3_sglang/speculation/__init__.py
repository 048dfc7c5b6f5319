"""Speculative decoding with SGLang's n-gram and DSpark drafts."""
