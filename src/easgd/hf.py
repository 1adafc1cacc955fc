"""Hugging Face's `Trainer` across unlike machines. It needs the `hf` extra."""

from easgd.util.extras import import_extra

import_extra("transformers", "hf", "easgd.hf")

from easgd.integrations.trainer import ElasticMixin, ElasticTrainer  # noqa: E402

__all__ = ["ElasticMixin", "ElasticTrainer"]
