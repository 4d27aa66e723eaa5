"""How weights and the KV cache are stored. Each format knows its own bytes."""
