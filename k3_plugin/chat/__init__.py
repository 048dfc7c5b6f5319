"""Turns a request's messages and images into a prompt. It runs no code from the checkpoint."""
