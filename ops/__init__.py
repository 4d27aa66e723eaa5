"""The public ops, and the choice of a kernel for each: validate once, resolve once, call."""
