"""Tensor parallelism. Rank 0 schedules and samples, and every rank computes its share."""
