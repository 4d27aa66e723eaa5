"""The engines that verikern is compared with: how each is installed and run, and the results."""
