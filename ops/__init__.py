"""What each op is, the choice of a kernel for it, and the public layers."""
