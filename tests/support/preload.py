"""Importing this module imports all that is slow to import. The tests' processes are forks of one that has done so."""

import gc
import importlib
import os
from contextlib import suppress
from unittest import mock

import torch

from easgd.cli.settings import load

MODULES = """
    easgd.train easgd.center easgd.control easgd.pull easgd.predict easgd.sample easgd.status easgd.hf
    easgd.dashboard easgd.reporting.pictures easgd.exchange.client.connector
    torch._dynamo torch.distributed.fsdp torch.distributed.checkpoint torch.distributed.optim torch.distributed.run
    torch.profiler._cupti_monitor torch.utils.serialization numpy.ctypeslib encodings.idna encodings.latin_1
    matplotlib.backends.backend_agg lightning peft peft.utils.transformers_weight_conversion
    trl.trainer.sft_trainer transformers.models.llama.modeling_llama
    transformers.models.distilbert.modeling_distilbert transformers.models.bert.tokenization_bert
    hypothesis.strategies pytest support.centers support.hub support.settings support.toy
""".split()  # noqa: SIM905

gc.disable()  # imports make no garbage, and looking for it takes a quarter of their time
# CUDA does not work in a fork of a process that has used it, and by default even `is_available` uses it.
with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
    for name in MODULES:
        with suppress(ImportError):  # the GPU tests run with few packages
            importlib.import_module(name)
# Hydra finds its plugins and builds its parser's tables when it is first used.
load(["+experiment=quadratic", "train.epochs=0.5", "run.dir=/a", "easgd.wire=int8"])
with suppress(ImportError):  # the first `from_pretrained` compiles hundreds of patterns for this
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")
torch.manual_seed(0)  # or the forks would share a seed that is new in each session
assert not torch.cuda.is_initialized()
gc.freeze()
gc.set_threshold(20_000)  # by default it collects after every 700 new objects
gc.enable()
