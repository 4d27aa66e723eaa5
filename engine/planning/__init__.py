"""All that is decided before weights load: options, kernels and memory."""
