"""`k3 bench`: speed on a CPU through a real host, beside llama.cpp and the machine's limits."""
