"""Ways to look at the model from outside: a layer at a time, or through a running server."""
