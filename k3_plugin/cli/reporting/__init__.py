"""Shows the `k3` command's results in a terminal, in a file or on a web page."""
