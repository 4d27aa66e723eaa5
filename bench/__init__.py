"""Speed measurement, beside what the machine can do at best."""
