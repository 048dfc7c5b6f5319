"""Applies RMS norm to the rows of x [T, D]: x / sqrt(mean(x²) + eps) ⊙ an fp32 weight."""
