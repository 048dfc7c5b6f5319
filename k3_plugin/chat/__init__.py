"""From a request's messages and images to a prompt, with no code from the checkpoint."""
