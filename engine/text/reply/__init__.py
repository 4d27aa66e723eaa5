"""A chat's reply: its reasoning, its answer and its tool calls, as each model writes them."""
