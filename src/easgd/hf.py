"""Hugging Face's `Trainer` across unlike machines. It needs the `hf` extra."""

from easgd.integrations.versions import check_version
from easgd.util.extras import import_extra

check_version(import_extra("transformers", "hf", "easgd.hf").__version__)

from easgd.integrations.trainer import ElasticMixin, ElasticTrainer  # noqa: E402

__all__ = ["ElasticMixin", "ElasticTrainer"]
