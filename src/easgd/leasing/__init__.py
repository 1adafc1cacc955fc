"""A worker's side of a job on a center server, for the trainer and for a user's own loop."""
