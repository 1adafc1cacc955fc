"""What `+experiment=lora` sees and learns of a file. In the expected texts, what is learned is in ⟦brackets⟧."""

import csv
import gzip
import json
from functools import cache
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import pre_tokenizers, processors

from easgd.data import finetuning
from easgd.data.chats import ChatFormat
from easgd.data.readers import documents
from easgd.data.readers.examples import Chat, ExampleFiles
from easgd.util.errors import UsageError
from support import hub
from support.processes import scratch_folder

CALLS = "{% for c in m.tool_calls or [] %}<{{ c.function.name }} {{ c.function.arguments | tojson }}>{% endfor %}"
TOOLS = "{% for tool in tools or [] %}<{{ tool.function.name }}>{% endfor %}{{ style or '' }}"


def template(body="{{ m.content }}" + CALLS, end="<e>", marks=False):
    answer = "{% generation %}" + body + "{% endgeneration %}" if marks else body
    turn = "{{ m.role[0] }}:{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}{% endif %}" + end
    return "<s>" + TOOLS + "{% for m in messages %}" + turn + "{% endfor %}{{ 'a:' if add_generation_prompt }}"


@cache
def chat_format(chat_template):
    """Its tokenizer opens a plain text with <s>, and has <e>, which only a template knows to be an end."""
    tokenizer = hub.tokenizer(chat_template)
    tokenizer.add_tokens(["<e>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>"])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return ChatFormat(tokenizer)


def chat(*texts, **last):
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | last]


def shared(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def write(path, records, encoding="utf-8"):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding)
    return path


def load(data, chat_template=template(), length=1024, **options):  # noqa: B008
    path = write(scratch_folder() / "rows.jsonl", data) if isinstance(data, list) else data
    return finetuning.prepare(ExampleFiles(train=str(path), **options), chat_format(chat_template), length)


def rows_of(examples, split):
    offsets = examples.rows.offsets
    return [examples.rows.tokens[offsets[row] : offsets[row + 1]].tolist() for row in examples.splits[split]]


CALL = {"name": "f", "arguments": {"x": 1}}
CALLED = '<s><f>u:q<e>a:⟦<f {"x": 1}><e>⟧t:r<e>a:⟦b<e>⟧'
FORMS = {
    "OpenAI's tools": (
        {
            "tools": [{"type": "function", "function": {"name": "f"}}],
            "messages": [
                *chat("q", None, tool_calls=[{"id": "1", "function": {"name": "f", "arguments": '{"x":1}'}}]),
                {"role": "tool", "tool_call_id": "1", "content": "r"},
                {"role": "assistant", "content": "b", "weight": 1},
            ],
        },
        CALLED,
    ),
    "OpenAI's functions": (
        {
            "functions": [{"name": "f"}],
            "messages": [
                *chat("q", None, function_call=CALL),
                {"role": "function", "name": "f", "content": "r"},
                {"role": "assistant", "content": "b"},
            ],
        },
        CALLED,
    ),
    "ShareGPT's tools": (
        {
            "tools": '[{"name": "f"}]',
            "conversations": shared(
                ("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "r"), ("gpt", "b")
            ),
        },
        CALLED,
    ),
    "a system column": (
        {"system": "y", "conversations": shared(("human", "q"), ("gpt", "b"))},
        "<s>s:y<e>u:q<e>a:⟦b<e>⟧",
    ),
    "a weight": ({"messages": chat("q", "b", weight=0) + chat("r", "c")}, "<s>u:q<e>a:b<e>u:r<e>a:⟦c<e>⟧"),
    "parts": ({"messages": chat([{"type": "text", "text": "q"}, "r"], "b")}, "<s>u:qr<e>a:⟦b<e>⟧"),
    "a system column in parts": ({"system": [{"text": "y"}], "messages": chat("q", "b")}, "<s>s:y<e>u:q<e>a:⟦b<e>⟧"),
    "Gemini's parts": (
        {"messages": [{"role": role, "parts": [{"text": role[0]}]} for role in ("user", "model")]},
        "<s>u:u<e>a:⟦m<e>⟧",
    ),
    "repeated ends": ({"messages": chat("q<e>", "b<e>\n</s>")}, "<s>u:q<e>a:⟦b<e>⟧"),
    "a text's own end": ({"text": "q</s>\n"}, "⟦<s>q</s>\n⟧"),
    "variables": ({"messages": chat("q", "b"), "chat_template_kwargs": {"style": "!"}}, "<s>!u:q<e>a:⟦b<e>⟧"),
    "special tokens": ({"messages": chat("<s>q", "b</s>")}, "<s>u:q<e>a:⟦b<e>⟧"),
    "Alpaca": (
        {"instruction": "q ", "input": "i", "output": "\n  b\n", "system": "y", "history": [["p", "o"]]},
        "<s>s:y<e>u:p<e>a:⟦o<e>⟧u:q\n\ni<e>a:⟦  b<e>⟧",
    ),
    "TRL's chats": (
        {"prompt": chat("p", "o", "q"), "completion": [{"role": "assistant", "content": "b"}]},
        "<s>u:p<e>a:o<e>u:q<e>a:⟦b<e>⟧",
    ),
    "TRL's chats in a spreadsheet": (
        {"prompt": json.dumps(chat("q")), "completion": '[{"role": "assistant", "content": "b"}]'},
        "<s>u:q<e>a:⟦b<e>⟧",
    ),
    "a question": ({"prompt": "q", "completion": "[]"}, "<s>u:q<e>a:⟦[]<e>⟧"),
    "a text": ({"text": "<s>q</s>"}, "⟦<s>q</s>⟧"),
}


@pytest.mark.parametrize("marks", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_learned_as_its_makers_define_it(name, marks):
    record, expected = FORMS[name]
    examples = load([record], template(marks=marks))
    assert (examples.example, examples.notes) == (expected, [])


def test_reasoning_may_be_a_part():
    record = {"messages": chat("q", [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "b"}])}
    assert load([record], template("{{ m.reasoning_content }}|{{ m.content }}")).example.endswith("⟦why|b<e>⟧")


def test_messages_are_known_under_any_name():
    assert load([{"dialog": chat("q", "b")}] * 2).example == "<s>u:q<e>a:⟦b<e>⟧"


def test_a_completion_that_continues_its_prompt_is_joined_to_it():
    records = [{"prompt": "def f():\n", "completion": "    pass\n"}]
    joined = load(records)
    assert joined.example == "<s>def f():\n⟦    pass\n</s>⟧" and not joined.is_chat and "as_chat" in joined.notes[0]
    assert load(records, as_chat=True).example == "<s>u:def f():<e>a:⟦    pass<e>⟧"
    assert load(records, legacy_chats=True).example == "<s>u:def f():<e>a:⟦pass<e>⟧"
    assert load([{"prompt": "1+1=", "completion": "2"}], as_chat=False).example == "<s>1+1=⟦2</s>⟧"
    rendered = write(scratch_folder() / "rows.jsonl", [{"prompt": "<s>user\nq</s>\n", "completion": "b</s>"}])
    options = ExampleFiles(train=str(rendered))
    for chats in (chat_format(None), ChatFormat(hub.tokenizer())):  # the second adds no <s> of its own
        assert finetuning.prepare(options, chats, 99).example == "<s>user\nq</s>\n⟦b</s>⟧"


@pytest.mark.parametrize(
    ("chat_template", "expected"),
    [
        (None, "<s>q\n⟦b</s>⟧r\n⟦c</s>⟧"),
        (template(end="{{ '<e>' if not loop.last }}"), "<s>u:q<e>a:⟦b<e>⟧u:r<e>a:⟦c</s>⟧"),
        (template(end="{{ '\n' }}"), "<s>u:q\na:⟦b</s>⟧\nu:r\na:⟦c</s>⟧\n"),
        (template("[{{ m.content }}]"), "<s>u:q<e>a:⟦[b]<e>⟧u:r<e>a:⟦[c]<e>⟧"),
        (template().replace(TOOLS, "{{ messages | length }}"), "<s>4u:q<e>a:⟦b<e>⟧u:r<e>a:⟦c<e>⟧"),
    ],
    ids=["none", "no last end", "no end", "wrapped", "unstable"],
)
def test_every_answer_ends_with_a_token_that_stops_sampling(chat_template, expected):
    assert load([{"messages": chat("q", "b", "r", "c")}], chat_template).example == expected
    assert all(text.endswith(tuple(chat_format(chat_template).stops)) for text in expected.split("⟧")[:-1])


@given(st.lists(st.text("asu: é\n", min_size=1).filter(str.strip), min_size=2, max_size=6), st.integers(0, 2))
def test_only_answers_and_their_ends_are_learned(texts, kind):
    chats = chat_format([None, template(end="</s>"), template(end="</s>", marks=True)][kind])
    ids, answers, left_out = chats.tokenise(Chat(chat(*texts)))
    assert [chats.tokenizer.decode(ids[span.start : span.stop]) for span in answers] == [
        f"{text}</s>" for text in texts[1::2]
    ]
    assert ids.count(0) == 1 and not left_out


@pytest.mark.parametrize(
    ("name", "end"), [("qwen2_5", "<|im_end|>"), ("qwen3", "<|im_end|>"), ("llama3_1", "<|eot_id|>")]
)
def test_a_real_template_decides_the_text_and_learns_no_question_or_result(name, end):
    real = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    messages = [
        *chat("QUESTION", "", tool_calls=[{"type": "function", "function": CALL}]),
        {"role": "tool", "content": "RESULT"},
        {"role": "assistant", "content": "b"},
        *chat("QUESTION", "<think>\nwhy\n</think>\n\nc"),
    ]
    shown = load([{"messages": messages}], real).example
    tokenizer = chat_format(real).tokenizer
    assert shown.replace("⟦", "").replace("⟧", "") == tokenizer.apply_chat_template(messages, tokenize=False)
    call, *answers = [part.split("⟧")[0] for part in shown.split("⟦")[1:]]
    assert answers == [f"b{end}", f"<think>\nwhy\n</think>\n\nc{end}"]
    assert '{"x": 1}' in call and call.endswith(end) and "RESULT" not in call and "QUESTION" not in call


def test_a_template_that_takes_arguments_as_text_gets_json():
    record = {"messages": chat("q", "", tool_calls=[CALL])}
    assert load([record], template().replace(" | tojson", "")).example == '<s>u:q<e>a:⟦<f {"x": 1}><e>⟧'


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"messages": chat("q", "b"), "rejected": chat("q", "c")}, "'rejected', which is not used"),
        ({"prompt": "q", "completion": "b", "label": False}, "'label', which is not used"),
        ({"messages": chat("q", [{"text": "b", "train": False}])}, "'content.train' of a message"),
        ({"input_ids": [1, 2]}, "'input_ids' is a list or a record"),
        ({"text": "q", "score": 1}, "other columns are not used: score"),
        ({"messages": chat("q", "b", reasoning_content="why")}, "'reasoning_content' of a message, which the model"),
        ({"messages": chat("q", "b"), "tools": [{"name": "f"}]}, "'tools', which the model"),
        ({"messages": chat("q", "b"), "chat_template_kwargs": {"a": 1}}, "'a' in chat_template_kwargs"),
        ({"messages": chat("q", "<think>why</think>b")}, "<think> reasoning"),
    ],
)
def test_what_is_not_used_is_named(record, named):
    (note,) = load([record, record], template("{{ m.content.split('</think>')[-1] }}").replace(TOOLS, "")).notes
    assert named in note


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": "Hi"}, "its messages are a text"),
        ({"messages": ["Hi", "Hello"]}, "message 1 is not a record"),
        ({"messages": chat("q", "b", role="asistant")}, "message 2 has the role"),
        ({"messages": chat("q", "b", weight=0.5)}, "message 2 has the weight 0.5"),
        ({"messages": chat([{"type": "image_url", "image_url": "a.png"}], "b")}, "of type 'image_url'"),
        ({"messages": chat("q", "b", tool_calls=[{"name": "f", "arguments": "{"}])}, "arguments .* not JSON"),
        ({"messages": chat("q", "b", tool_calls=[CALL])}, "chat template does not write tool_calls"),
    ],
)
def test_a_row_that_cannot_be_used_is_named_by_its_number(record, cause):
    good = {"messages": chat("q", "b")}
    with pytest.raises(UsageError, match=f"row 3.*{cause}"):
        load([good, good, record, good], hub.TEMPLATE)


def test_preferences_alone_are_refused():
    with pytest.raises(UsageError, match="columns prompt, chosen, rejected, which are not"):
        load([{"prompt": "q", "chosen": "b", "rejected": "c"}])


def test_empty_rows_and_files_are_skipped_and_counted(tmp_path):
    empty = [None, {}, "", [], {"messages": []}, {"messages": chat("q")}, {"messages": chat("q", " ")}]
    write(tmp_path / "a.jsonl", [{"messages": chat("q", "b")}, *empty, {"messages": chat("q", "b", weight=0)}])
    for name, content in {"b.jsonl": b"", "c.jsonl": b"\n", "d.csv": b"messages\n", "e.txt": b""}.items():
        (tmp_path / name).write_bytes(content)
    examples = load(tmp_path)
    rows, files = examples.notes
    assert len(examples.splits["train"]) == 1 and "has 8 row(s)" in rows and "row 2 of" in rows and "4 empty" in files
    with pytest.raises(UsageError, match=r"has nothing to learn; .*1 empty file"):
        load(tmp_path / "b.jsonl")


def test_a_folder_of_json_is_read_and_a_file_of_another_kind_in_it_is_named(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"messages": chat("q", "b")}]))
    assert load(tmp_path).example == "<s>u:q<e>a:⟦b<e>⟧"
    (tmp_path / "README.md").write_text("# Chats")
    assert "look like JSON" in load(write(tmp_path / "b.txt", [{"messages": chat("q", "b")}])).notes[0]
    (tmp_path / "b.txt").rename(tmp_path / "b.jsonl")
    with pytest.raises(UsageError, match=r"README.md has texts, .*b.jsonl has chats"):
        load(tmp_path)


def test_an_answer_is_not_learned_without_its_end():
    examples = load([{"messages": chat("q", "b", "r", "c" * 30)}, {"messages": chat("q", "b" * 30)}], length=20)
    assert examples.example == "<s>u:q<e>a:⟦b<e>⟧u:r<e>a:ccccc" and len(examples.splits["train"]) == 1
    assert "cut short (first: row 1" in examples.notes[0] and "skipped (first: row 2" in examples.notes[1]


def test_the_same_examples_give_the_same_rows_however_they_are_saved(tmp_path, monkeypatch):
    pairs = [(f"Say {number}, é", "yes") for number in range(40)]
    records = [{"messages": chat(*pair)} for pair in pairs]
    clean = load(records)
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/0.json.gz").write_bytes(gzip.compress(write(tmp_path / "0", records[:1]).read_bytes()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records[1:]), tmp_path / "shards/1.parquet")
    (tmp_path / "a.json").write_text(json.dumps([{"instruction": q, "input": "", "output": a} for q, a in pairs]))
    with (tmp_path / "b.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Ask", "Reply"), *((f" {q}", a) for q, a in pairs)])
    datasets.DatasetDict(train=datasets.Dataset.from_list(records)).save_to_disk(tmp_path / "saved")
    on_the_hub = {("our/chats", "all"): datasets.load_from_disk(tmp_path / "saved")}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: on_the_hub[name])
    for other in (
        *(load(tmp_path / name) for name in ("shards", "a.json", "saved")),
        load("our/chats:all:train"),
        load(tmp_path / "b.csv", prompt_column="Ask", completion_column="reply"),
        load(write(tmp_path / "c.jsonl", [{"prompt": q, "completion": a} for q, a in pairs], "utf-16")),
    ):
        assert (other.fingerprint, rows_of(other, "val")) == (clean.fingerprint, rows_of(clean, "val"))
    assert [len(clean.splits[split]) for split in ("train", "val", "test")] == [36, 2, 2]
    with pytest.raises(UsageError, match="neither a file nor a data set"):
        load("our/slip")


def test_parquet_adds_no_arguments_to_a_call(tmp_path):
    records = [{"messages": chat("q", "", tool_calls=[{"name": "f", "arguments": {name: 1}}])} for name in "xy"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "rows.parquet")
    assert load(tmp_path / "rows.parquet").fingerprint == load(records).fingerprint


def test_the_fingerprint_covers_weights_and_tools():
    records = [{"messages": chat("q", "b", weight=weight) + chat("r", "c")} for weight in (0, 1)]
    assert len({load([record]).fingerprint for record in [*records, records[1] | {"tools": [CALL]}]}) == 3


def test_a_long_text_is_learned_whole_and_its_end_is_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 64)
    tokenizer = hub.tokenizer(None)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    (tmp_path / "book.txt").write_text(text := ".\n".join(f"line {number}" for number in range(200)))
    examples = finetuning.prepare(ExampleFiles(train=str(tmp_path / "book.txt")), ChatFormat(tokenizer), 32)
    learned = [token for split in ("train", "val", "test") for row in rows_of(examples, split) for token in row[1:]]
    assert learned == [*tokenizer(text)["input_ids"][1:], tokenizer.eos_token_id]


def test_a_run_of_the_second_release_keeps_its_fingerprint_and_its_rows():
    """35619a0 gave these figures. It dropped the column and the weight, and trimmed the texts."""
    records = [{"system": "y", "messages": chat(f" q{n}", "b" * n + "b\n", weight=0.5)} for n in range(60)]
    examples = load(records, hub.TEMPLATE, length=40, legacy_chats=True)
    assert (examples.fingerprint, [sum(map(sum, rows_of(examples, s))) for s in ("train", "val", "test")]) == (
        "8ca9557f51f0bcf3",
        [-42140, -2762, -2568],
    )
    assert "'system', which is not used" in examples.notes[0] and "'weight', which is not used" in examples.notes[1]
