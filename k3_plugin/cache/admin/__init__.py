"""The work behind `k3 cache`. All of it is safe while servers use the folder."""
