"""How the settings have changed since the first release, so that a run begun by any release still resumes.

`tests/trainer/test_upgrade.py` fails for a change that is missing here. To record one:

- A new key goes into `ADDED_KEYS`. If it cannot affect the result, add it also to `_CIRCUMSTANCES` in `config.py`.
- A changed default in `configs/` goes into `EARLIER_DEFAULTS`. So does that of a new key, if it changes results.
- A new experiment's files go into `ADDED_CONFIGS`.

After either of the last two, run `python tests/support/pins.py`, which pins the new defaults. A default in a task's
dataclass, which a user's own experiment gets, is recorded under the task's `_target_` in place of a file's name.
"""

from typing import Any

# Each new key, with the value that does what earlier releases did. At that value it stays out of run.dir's hash.
# A task's `model.` and `data.` keys go under its `_target_`, since another task may have a key of the same name.
ADDED_KEYS: dict[str, dict[str, Any]] = {
    "every task": {
        "easgd.fragments": 1,
        "easgd.offload": None,
        "easgd.island": None,
        "easgd.buffers": [],
        "easgd.outlier_ratio": 30.0,
        "train.steps": None,
        "train.tokens": None,
    },
    "easgd.tasks.lora.LoRA": {"data.as_chat": None, "data.legacy_chats": True},
}

# Files in configs/ that the first release lacked. Hydra prefers them to a user's own of the same name, which must win.
ADDED_CONFIGS = ["experiment/gpt.yaml", "experiment/lora.yaml", "size/1m.yaml", "size/12m.yaml", "size/124m.yaml"]

# For each release that changed defaults, the oldest first: the files in configs/, and the values that they had before.
# Entry N restores generation N of the defaults.
EARLIER_DEFAULTS: list[dict[str, dict[str, Any]]] = [
    {f"experiment/{name}.yaml": {"easgd.rule": "delayed"} for name in ("cifar", "lm")}
    | {"experiment/gpt.yaml": {"easgd.rule": "delayed", "easgd.wire": "int8", "easgd.tau": 8}},
    {"config.yaml": {"easgd.center_momentum": "${unless_streaming:0.0}"}}
    | {name: {"data.legacy_chats": True} for name in ("experiment/lora.yaml", "easgd.tasks.lora.LoRA")},
]
