"""How the `k3` command shows results: in a terminal, and as a web page."""
