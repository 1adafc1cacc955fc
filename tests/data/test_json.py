"""The JSON that a run and a prediction write."""

import datetime
import json
import math
from decimal import Decimal

import numpy as np

from easgd.prediction.output import write_rows
from easgd.util.files import write_json


def test_a_figure_that_is_not_finite_is_null(tmp_path):
    figures = {"loss": math.nan, "by class": {"é": (np.float64(1e-5), -math.inf), 3: np.float64("nan")}}
    write_json(tmp_path / "a.json", figures)
    text = (tmp_path / "a.json").read_text("utf-8")
    assert json.loads(text) == {"loss": None, "by class": {"é": [1e-5, None], "3": None}}
    assert text.startswith('{\n  "loss": null,\n') and "é" in text


def test_a_prediction_keeps_the_spelling_of_the_other_cells(tmp_path):
    row = [math.nan, [b"caf\xc3\xa9", math.inf], datetime.datetime(2024, 3, 1, 9), Decimal("1.10"), 2**70]
    write_rows(tmp_path / "a.jsonl", list("abcde"), [row])
    expected = f'{{"a": null, "b": ["café", null], "c": "2024-03-01 09:00:00", "d": "1.10", "e": {2**70}}}\n'
    assert (tmp_path / "a.jsonl").read_text("utf-8") == expected
