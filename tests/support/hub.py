"""A tiny language model built from a config, and a user's `Trainer` script around it."""

import json
import os
import signal
import time
from pathlib import Path

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from easgd.core.sharding import whole
from easgd.hf import ElasticTrainer

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
ROWS = 240


def tokenizer(template=TEMPLATE):
    """A token for each byte."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, chat_template=template, **names)


def save_base(folder, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=258, bos_token_id=0, eos_token_id=1, initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def row(number):
    """A count upwards, which is quickly learned. The first token is the row's number."""
    ids = [number, *(2 + (number + place) % 8 for place in range(8))]
    return {"input_ids": ids, "labels": [-100, -100, *ids[2:]]}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(row, range(ROWS))


def trained(model):
    is_adapted = hasattr(model, "peft_config")
    return {name: whole(p).clone() for name, p in model.named_parameters() if "lora" in name or not is_adapted}


def rows_seen(folder):
    path = Path(folder, "rows")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Watch(transformers.TrainerCallback):
    """Paces the steps. The first waits until every machine in `company` has come, the second until each has rows."""

    def __init__(self, folder, seconds, company, die_at, leave_at):
        self.folder, self.seconds, self.company, self.die_at, self.leave_at = folder, seconds, company, die_at, leave_at
        self.rates, self.epochs, self.first_step = [], 0, None

    def on_train_begin(self, args, state, control, **_):
        self.first_step = state.global_step
        (self.folder / "here").touch()
        while not all((other / "here").exists() for other in self.company):
            time.sleep(0.01)

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        self.rates.append(optimizer.param_groups[0]["lr"])
        if self.rates[-1] != self.rates[0]:
            (self.folder / "new-rate").touch()

    def on_step_end(self, args, state, control, **_):
        time.sleep(self.seconds)
        while not all((other / "rows").exists() for other in self.company):
            time.sleep(0.01)
        if state.global_step == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        control.should_training_stop |= state.global_step == self.leave_at

    def on_epoch_end(self, args, state, control, **_):
        self.epochs += 1


def build(base, folder, elastic=None, *, kind=ElasticTrainer, lora=None, data=None, callbacks=(), **arguments):
    model, held_out = transformers.AutoModelForCausalLM.from_pretrained(base), arguments.pop("held_out", None)
    if arguments.pop("seeded", False):
        torch.manual_seed(0)
    if lora is not False:
        model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | (lora or {})))

    def note_rows(module, _, inputs):
        if module.training:
            with Path(folder, "rows").open("a") as file:
                file.writelines(f"{number}\n" for number in inputs["input_ids"][:, 0].tolist())

    Path(folder).mkdir(exist_ok=True)
    model.register_forward_pre_hook(note_rows, with_kwargs=True)
    defaults = {"output_dir": str(folder), "learning_rate": 0.02, "per_device_train_batch_size": 4, "use_cpu": True}
    defaults |= {"num_train_epochs": 2, "per_device_eval_batch_size": 16, "disable_tqdm": True, "report_to": "none"}
    return kind(
        model=model,
        args=transformers.TrainingArguments(**defaults | arguments),
        train_dataset=data or [row(number) for number in range(ROWS)],
        eval_dataset=held_out or [row(number) for number in range(ROWS, ROWS + 16)],
        callbacks=list(callbacks),
        **({"elastic": {"timeout": 60} | elastic} if elastic is not None else {}),
    )


def script(base, folder, elastic, options=None):
    """Trains, evaluates and saves, as a user would."""
    options = dict(options or {})
    pace = [
        options.pop(key, default) for key, default in (("pace", 0), ("company", ()), ("die_at", 0), ("leave_at", 0))
    ]
    watch, resume = Watch(folder, *pace), options.pop("resume", None)
    trainer = build(base, folder, elastic, callbacks=[watch, *options.pop("callbacks", ())], **options)
    trainer.train(resume_from_checkpoint=resume)
    history = list(trainer.state.log_history)
    trainer.save_model(folder / "final")
    return vars(watch) | {
        "weights": trained(trainer.model),
        "loss": trainer.evaluate()["eval_loss"],
        "evaluations": [entry["eval_loss"] for entry in history if "eval_loss" in entry],
        "evaluation_steps": [entry["step"] for entry in history if "eval_loss" in entry],
        "speed": history[-1],
        "state": trainer.state,
        "output_dir": trainer.args.output_dir,
    }


def load_adapter(base, folder):
    return trained(peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), folder))
