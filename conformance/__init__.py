"""Cases, oracles and error budgets that show each kernel agrees with the reference."""
