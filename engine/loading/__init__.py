"""From a plan to a running engine."""
