"""From safetensors shards to one rank's tensors, checked before any weight is read."""
