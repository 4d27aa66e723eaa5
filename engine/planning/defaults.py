"""Defaults that the command's help shows, kept apart so that showing them does not load torch."""

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_BATCHED_TOKENS = 1024
DEFAULT_SEQS = 128
DEFAULT_LOG_INTERVAL = 10.0
