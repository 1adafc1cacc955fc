"""What TensorBoard shows beside the curves: their layout, the settings, the final figures and the task's pictures."""

import re
import struct
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from tensorboard.compat.proto.summary_pb2 import Summary as Proto
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.util.tensor_util import make_tensor_proto

from easgd.reporting.curves import Curves
from easgd.reporting.summary import Summary, headline

RUN, CHANGES = "job", "changes"
FLOAT32_MAX = 3.4e38
COMPARED_SECTIONS = ("easgd", "optimizer", "schedule", "gradient", "train", "model")


def _questions(metric: str) -> dict[str, dict[str, str]]:
    """For each question, its charts' titles and tags."""
    return {
        "Is the center improving?": {
            f"Center: validation {metric}": f"center/val_{metric}",
            "Workers: training loss": "worker/loss",
        },
        "What do more machines give?": {
            "Throughput over the fastest machine's": "center/throughput_over_fastest",
            "The gain, which multiplies the learning rate": "center/gain",
            "The center's step, in plain averages": "center/step_length",
            "Part of the work": "worker/part_of_the_work",
        },
        "Are the workers drifting apart?": {
            "Distance from the center": "worker/distance_from_center",
            "Gradient norm": "worker/gradient_norm",
        },
        "Who is slow or gone?": {
            "Samples a second": "speed/samples_per_second",
            "Live workers": "center/live_workers",
            "Waiting: ms a step": "ms_per_step/waiting",
        },
    }


def show_job(curves: Curves, config_yaml: str, metric: str) -> None:
    layout = layout_pb2.Layout()
    for question, charts in _questions(metric or "loss").items():
        category = layout.category.add(title=question)
        for title, tag in charts.items():
            category.chart.add(title=title).multiline.tag.append(f"^{re.escape(tag)}$")
    layout.category.add(title="What was changed, and when?").chart.add(title="Settings").multiline.tag.append(
        "^changes/"
    )
    tensor = make_tensor_proto(layout.SerializeToString())
    values = [Proto.Value(tag=metadata.CONFIG_SUMMARY_TAG, metadata=metadata.create_summary_metadata(), tensor=tensor)]
    # Indented, it is a block of code, in which Markdown and HTML stay text.
    values += text_pb("config", textwrap.indent(config_yaml, "    ")).value
    values += hparams_pb(_hyperparameters(config_yaml), trial_id=curves.folder.resolve().parent.name).value
    curves.add_values(RUN, 0, values)


def show_changes(curves: Curves, at: int, changes: Mapping[str, tuple[Any, Any]]) -> None:
    """The value before and the one after share a step, so each change is an upright stroke on the job's axis."""
    for key, values in changes.items():
        for value in values:
            if isinstance(value, int | float):
                curves.add(CHANGES, at, {f"changes/{key}": min(value, FLOAT32_MAX)})
    lines = "\n".join(f"    {key}: {old} -> {new}" for key, (old, new) in changes.items())
    curves.add_values(CHANGES, at, text_pb("changes", lines).value)


def show_result(curves: Curves, summary: Summary, export: Path) -> None:
    final = {
        f"final/{split}_{name}": value for split, found in summary.metrics.items() for name, value in headline(found)
    }
    curves.add(RUN, 0, final | {"final/seconds": summary.seconds, "final/workers": summary.workers})
    for path in sorted(export.glob("pictures/*.png")):
        show_picture(curves, path)


def show_picture(curves: Curves, path: Path) -> None:
    with suppress(struct.error):
        png = path.read_bytes()
        width, height = struct.unpack_from(">ii", png, 16)
        image = Proto.Image(width=width, height=height, colorspace=4, encoded_image_string=png)
        curves.add_values(RUN, 0, [Proto.Value(tag=path.stem, image=image)])


def _hyperparameters(config_yaml: str) -> dict[str, Any]:
    try:
        config = yaml.safe_load(config_yaml)
        found = {f"{section}.{key}": value for section in COMPARED_SECTIONS for key, value in config[section].items()}
        found |= {"exchange": config["exchange"]["kind"], "seed": config["seed"]}
    except (yaml.YAMLError, TypeError, KeyError, AttributeError):  # a center takes its first worker's word for it
        return {}
    return {key: value if isinstance(value, int | float) else str(value) for key, value in found.items()}
