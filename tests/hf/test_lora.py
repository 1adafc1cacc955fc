"""`+experiment=lora`: its batches, its log and its export. tests/data/test_finetuning.py covers its files."""

import json
import logging
import signal

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from easgd.data.readers.examples import ExampleFiles
from easgd.tasks.lora import AdapterConfig, ExportedAdapter, LoRA
from easgd.util.errors import UsageError
from support import hub, runs
from support.centers import Center, Proxy
from support.processes import command, wait_until

PAIRS = [(f"Say {number}, é", "yes") for number in range(100)]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def test_the_targets_are_the_answers_and_the_log_shows_one(base, tmp_path, caplog):
    caplog.set_level(logging.INFO, "easgd")
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": q, "completion": a} for q, a in PAIRS])
    task = LoRA(AdapterConfig(str(base)), ExampleFiles(train=str(path)))
    _, targets = task.batch("train", torch.cat(list(task.epoch(8, torch.Generator()))))
    assert hub.tokenizer().decode(targets[targets >= 0]) == "yes</s>" * 90
    assert r"Say 0, é</s>\n<s>assistant\n⟦yes</s>⟧" in caplog.text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_any_adapter_is_sampled_up_to_the_token_that_ends_its_templates_turn(base, tmp_path, config):
    tokenizer = hub.tokenizer(hub.TEMPLATE.replace("</s>", "<end>"))
    tokenizer.add_tokens(["<end>"])
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    adapter = ExportedAdapter(tmp_path)
    says = iter(tokenizer("yes<end>no")["input_ids"])

    def say(module, inputs, logits):
        logits[..., next(says)] = 1e9

    adapter._model.get_output_embeddings().register_forward_hook(say)
    assert adapter.sample("Well?", 6, 1.0, 0) == "yes"


def test_a_continuation_keeps_the_space_before_its_first_word(base, tmp_path):
    words = Tokenizer(models.WordLevel({"</s>": 1, "▁the": 2, "▁sky": 3}, "</s>"))
    words.pre_tokenizer = pre_tokenizers.Metaspace()
    words.decoder = decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(tmp_path)
    adapter = ExportedAdapter(tmp_path)
    adapter._model.generate = lambda **_: torch.tensor([[2, 3, 1]])
    assert adapter.sample("the", 2, 1.0, 0) == "the sky"


def test_adalora_is_refused_by_name(base, tmp_path):
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(base), peft.AdaLoraConfig(total_step=9)
    )
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to="none")
    with pytest.raises(UsageError, match="cannot use AdaLoRA"):
        hub.ElasticTrainer(model=model, args=arguments, train_dataset=[hub.row(2)]).train()


@pytest.mark.e2e
def test_unlike_workers_send_only_the_adapter_and_count_every_byte(base, tmp_path):
    path = write_lines(tmp_path / "pairs.jsonl", [{"prompt": q, "completion": a} for q, a in PAIRS])
    center = Center(tmp_path / "center", "--linger", 600)
    job = ["+experiment=lora", f"model.name={base}", f"data.train={path}", "optimizer.lr=0.02", "train.epochs=30"]
    with Proxy(center) as link:
        job += ["exchange=server", f"exchange.address={link.address}", f"run.dir={tmp_path / 'workers'}"]
        first = command("easgd.train", *job, "train.batch_size=8")
        wait_until(lambda: center.status()["seeded"] or not first.running, "the job")
        first.signal(signal.SIGSTOP)  # or it might do the whole job alone
        second = command("easgd.train", *job, "train.batch_size=5", "train.accumulate=3")
        wait_until(lambda: len(center.status()["workers"]) == 2 or not second.running, "the second worker")
        first.signal(signal.SIGCONT)
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    summary = runs.summary(center.folder)
    assert summary["samples"] == 30 * 90 and 0.8 * link.bytes_up < summary["bytes_sent"] <= link.bytes_up
    for files in ((center.folder / "model").iterdir(), (tmp_path / "workers").rglob("last.pt")):
        assert all(b"embed_tokens.weight" not in file.read_bytes() for file in files)
    assert hub.load_adapter(base, center.folder / "model")
    sampler = command("easgd.sample", center.folder, "--prompt", "Say 7, é", "--temperature", 0.01)
    assert sampler.wait() == 0 and sampler.output == "yes\n"
