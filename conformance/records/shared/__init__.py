"""The values, layouts and cases that several records use."""
