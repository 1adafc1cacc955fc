"""What the commands share: the console, errors as exit codes, and Hydra."""
