"""Users' files as texts, labels and tokens."""
