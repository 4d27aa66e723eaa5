"""What a request may ask of the sampler, and what each of those things means."""
