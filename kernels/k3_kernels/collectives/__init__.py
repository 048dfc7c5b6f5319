"""Exchanges tensors among the ranks of one machine. Elsewhere the host's own collectives do it.

`all_reduce` gives every rank ((x₀ + x₁) + x₂) + …, added in fp32 and rounded once. `gather_columns`
gives every rank their tensors side by side, in rank order.
"""
