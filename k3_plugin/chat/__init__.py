"""K3's tokenizer and chat format, so that no code from a checkpoint has to run."""
