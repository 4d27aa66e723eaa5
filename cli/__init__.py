"""The `verikern` command."""
