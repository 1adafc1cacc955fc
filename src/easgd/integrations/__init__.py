"""Hugging Face's `Trainer`. The public names are in `easgd.hf`."""
