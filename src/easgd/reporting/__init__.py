"""What a job tells its owner: the best evaluation, the summary, curves and pictures."""
