"""Every patch of SGLang's internals, with its reason. tests/sglang exercises each one."""
