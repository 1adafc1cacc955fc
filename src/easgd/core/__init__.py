"""The rule and what it works on: the weights' layout, their encodings, the period and the saved state."""
