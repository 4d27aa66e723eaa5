"""The public layers and functions: validate once, choose a kernel once, call."""
