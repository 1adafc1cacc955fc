"""The two kinds of job: ranks that take their steps together, and workers that lease data from a center."""
