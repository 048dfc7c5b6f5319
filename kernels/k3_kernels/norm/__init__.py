"""x / sqrt(mean(x²) + eps) ⊙ weight, over the rows of x [T, D]. The weight is fp32."""
