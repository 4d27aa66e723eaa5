"""The parts that layers are made of, each whole in one file."""
