"""Shows what the model does with a prompt: what it reads, forgets and routes."""
