"""Hugging Face's `Trainer` across unlike machines. It needs the `hf` extra."""

from easgd.integrations.versions import check_versions

check_versions()

from easgd.integrations.trainer import ElasticMixin, ElasticTrainer  # noqa: E402

__all__ = ["ElasticMixin", "ElasticTrainer"]
