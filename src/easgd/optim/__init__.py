"""The public optimizers, where in a step each rule exchanges, and the local step."""
