"""Runs kernels through their records: guarded buffers, budgets, sampling and reports."""
