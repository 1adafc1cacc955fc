"""Files as people save them."""

import csv
import io
import json
import uuid

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from easgd.cli.settings import load
from easgd.data import corpus as corpus_module
from easgd.data.corpus import TextData, read_corpus
from easgd.data.labels import stratified_split
from easgd.data.readers import structured
from easgd.data.readers.source import Source
from easgd.util.errors import UsageError
from support.processes import scratch_folder

TEXTS = ['where is my "new" card', "café, naïve; a|b", "two\nlines here", "it costs 1,50 €", "NA", "what is this?"]
ROWS = [
    [f"{text} {copy or ''}".strip(), label]
    for copy in range(3)
    for text, label in zip(TEXTS, ["007", "NA", "1.10"] * 2, strict=True)
]
HEADER = ["text", "label"]


def delimited(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def xlsx(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def read(content, name="data.csv", **options):
    path = scratch_folder() / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_corpus(TextData(train=str(path), val_share=0, test_share=0, **options))


def rows_of(corpus):
    return [[text, *labels] for text, labels in zip(corpus.texts["train"], corpus.labels["train"], strict=True)]


CLEAN, RECORDS = delimited([HEADER, *ROWS]), [dict(zip(HEADER, row, strict=True)) for row in ROWS]
SAVED = {
    "clean.csv": CLEAN,
    **{f"{name}.csv": CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    **{f"{ord(mark)}.csv": delimited([HEADER, *ROWS], delimiter=mark) for mark in ";\t|"},
    "declared.csv": "sep=;\n" + delimited([HEADER, *ROWS], delimiter=";"),
    "quoted.csv": delimited([HEADER, *ROWS], quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "names.csv": delimited([[" TEXT ", "Label "], *ROWS]),
    "foreign.csv": delimited([["Beschwerde", "Abteilung"], *ROWS]),
    "titles.csv": delimited([["Tickets"], ["Exported", "today"], [], HEADER, *ROWS]),
    "narrow.csv": delimited(
        [["Description", "Export"], ["id", "Bemerkung", "Kategorie"], *([n, *row] for n, row in enumerate(ROWS))]
    ),
    "indexed.csv": delimited([["", *HEADER], *([n, *row] for n, row in enumerate(ROWS))]),
    "gaps.csv": delimited([[], HEADER, ["", ""], *ROWS[:5], [], [" "], *ROWS[5:], ["", ""]]),
    "joined.csv": delimited([HEADER, *ROWS[:5], HEADER, *ROWS[5:]]),
    "headless.csv": delimited(ROWS),
    "swapped.tsv": delimited([[number, label, text] for number, (text, label) in enumerate(ROWS)], delimiter="\t"),
    "trailing.csv": delimited([[*row, "", ""] for row in [HEADER, *ROWS]]),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))),
    "pandas.json": json.dumps({name: {n: row[name] for n, row in enumerate(RECORDS)} for name in HEADER}),
    "arrays.json": json.dumps([HEADER, *ROWS]),
    "table.parquet": parquet(RECORDS),
    "book.xlsx": xlsx([["Read me"]], [["Tickets"], [], [None, *HEADER], *([None, *row] for row in ROWS)]),
    "book.csv": xlsx(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(name):
    assert rows_of(read(SAVED[name], name)) == ROWS


@given(
    texts=st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20), min_size=2, max_size=12
    ),
    separator=st.sampled_from(",;\t"),
)
def test_any_text_survives_a_csv(texts, separator):
    rows = [[text.strip(), "ab"[number % 2]] for number, text in enumerate([*texts, "not all empty"])]
    assert rows_of(read(delimited([HEADER, *rows], delimiter=separator))) == rows


@given(texts=st.lists(st.text('{}[],"\\ \né'), min_size=1, max_size=8), indent=st.sampled_from([None, 40]))
def test_a_json_list_is_read_a_record_at_a_time(texts, indent):
    (path := scratch_folder() / "a.json").write_text(json.dumps([{"a": [text]} for text in texts * 20], indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(structured, "BLOCK_CHARACTERS", 7)
        patch.setattr(structured, "MAX_UNSTREAMED_BYTES", 3000)
        _, rows = structured.read_json(Source("data.train", str(path)), "utf-8", ())
        assert [cells for _, cells in rows] == [[[text]] for text in texts * 20]


@pytest.mark.parametrize(
    ("text", "encoding"), [("где моя новая карта", "cp1251"), ("新しいカードはどこですか", "cp932")]
)
def test_a_regional_encoding_is_guessed_aloud(text, encoding):
    corpus = read(delimited([HEADER, *[[text, "a"]] * 20]).encode(encoding))
    assert corpus.texts["train"][0] == text and f"is read as {encoding}" in corpus.notes[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("la città è più bella", "cp1252"),
        ("não há cartões novos", "cp1252"),
        ("it’s £5", "cp1252"),
        ("πού είναι η νέα μου κάρτα", "cp1253"),
        ("我的新卡在哪里，我已经等了一个星期", "gb18030"),
        ("새 카드는 어디에 있습니까", "cp949"),
    ],
)
def test_an_encoding_is_found_from_one_line_deep_in_a_file(text, encoding):
    corpus = read(delimited([HEADER, *[["where is my new card", "a"]] * 3000, [text, "a"]]).encode(encoding))
    assert corpus.texts["train"][-1] == text
    assert f"is read as {encoding}" in corpus.notes[0] and "data.encoding=NAME" in corpus.notes[0]


def test_a_guess_shows_its_reading_and_can_be_overruled():
    content = delimited([HEADER, ["moje nová karta nepřišla", "a"]]).encode("cp1250")
    assert "is read as cp1250" in read(content).notes[0] and "moje nová karta" in read(content).notes[0]
    corpus = read(content, encoding="cp1252")
    assert corpus.texts["train"] == ["moje nová karta nepøišla"] and not corpus.notes


def test_western_names_are_not_taken_for_a_neighbouring_code_page():
    names = ["Pavlodar oblysy", "lskie", "Benedikt", "Rivière du Rempart", "Kajanaland"]
    assert read(delimited([HEADER, *([name, "a"] for name in names)]).encode("cp1252")).texts["train"] == names


def test_valid_csv_that_may_have_swallowed_rows_is_pointed_out():
    assert "quoted cell from line 2" in read('text,label\n"open,a\nrow,b\n5",a\n' + "more,b\n" * 9).notes[0]


@pytest.mark.parametrize(("last", "separator"), [('closed"', "\t"), ('"Hi" she said', "\t"), ('"Hi" she said', ",")])
def test_stray_quotes_never_swallow_rows(last, separator):
    rows = [['"left open', "ham"], ["the one between", "spam"], [last, "ham"], ["one more text", "spam"]]
    corpus = read("".join(f"{label}{separator}{text}\n" for text, label in rows))
    assert rows_of(corpus) == rows and "stray quote at line 1" in corpus.notes[0]


@pytest.mark.parametrize("others", [["bug", "question"], ["bug", "praise"]])
def test_a_label_that_looks_like_a_column_name_is_not_a_header(others):
    rows = [["how do I pay", "question"], *([f"this is number {n}", others[n % 2]] for n in range(8))]
    assert rows_of(read(delimited(rows))) == rows


def test_a_surveys_questions_are_a_header_and_a_total_or_an_empty_text_is_pointed_out():
    rows = [[f"answer number {n}", "ab"[n % 2]] for n in range(50)]
    assert rows_of(read(delimited([["What did you think of our service?", "Rating given"], *rows]))) == rows
    notes = " ".join(read(delimited([HEADER, *rows, ["", "a"], ["Total", 50]])).notes)
    assert "'50' at row 53" in notes and "no text, the first at row 52" in notes


def test_names_and_separators_are_taken_as_typed(tmp_path):
    (path := tmp_path / "données (1), it's.csv").write_text("Größe;b\none;1.10\ntwo;1.1\n")
    settings = [f"data.train={path}", "data.separator=;", "data.text_column=Größe", "data.positive_label=1.10"]
    assert load(["+experiment=lstm", *settings])[1]().size("train") == 2


def test_numbers_in_a_workbook_become_the_labels_that_a_csv_has():
    assert rows_of(read(xlsx([HEADER, ["a b", 1], [12, 2.0], ["c", 2.5]]), "a.xlsx")) == [
        ["a b", "1"],
        ["12", "2"],
        ["c", "2.5"],
    ]


def test_columns_are_chosen_by_name_or_position():
    content = delimited([["Subject Line", "body", "team", "mood"], ["a", "b", "c", "d"]])
    assert rows_of(read(content, text_column="subject_line", label_column=3)) == [["a", "d"]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "has no rows"),
        ("text,label\n", {}, "has no rows"),
        ("text,label\na,x\nb, c,y\nd,x\n", {}, "has 3 cells at row 3"),
        ('text,label\n"a,b",x\n"open,y\nd,x\n', {}, "quote that is unclosed .* at line 3"),
        ("text,label\na,x\nb,\nc,y\n", {}, "1 row.* with no label, the first at row 3.*skip_unlabelled"),
        ("text,label\na,x\n", {"label_column": "tag"}, r"no column for data.label_column=tag.* 1 \('label'\)"),
        ("text,team,mood\n" + "a b,x,y\n" * 4, {}, "does not show which is the label column"),
        ("text,id,label\n,a,x\n,b,y\n", {}, "nothing in its text column"),
        ('"text","label"\n"a","x"\n"a 5" disk","y"\n', {}, "out of place in the row at line 3"),
        ("[{}, {}]", {"name": "a.json"}, "has no rows"),
        ('[{"text": "a"},\n' + '{"text": "a"},\n' * 99 + '{"text" 1}]', {}, "not valid JSON at line 101"),
        ('[{"text": "a"},\n{"text": "b"}', {}, "is cut short"),
        ('[{"text": "a"}]\n[{"text": "b"}]', {}, "goes on after its list ends at line 1"),
        ("text\na b\nc d\n", {}, "has one column"),
        ('{"text": "a", "label": "x"}\n{"text": "b"\n', {}, "not valid JSON at line 2"),
        ("text,label\né,x\n".encode() + b"\xff,y\n", {}, "not utf-8 at line 3"),
        (("text,label\né,x\n" + "a,x\n" * 20_000).encode() + b"\xff,y\n", {}, "not utf-8 at line 20003"),
        ("text,label\nTGA ヘッダーのメモリ,x\n".encode("euc_jp"), {}, "line 2; .* data.encoding=NAME"),
        ("text,label\nмоя карта,x\n".encode("cp1251"), {"encoding": "utf-8"}, "line 2; .* data.encoding=NAME"),
        (("text,label\na café,x\nb\0,y\n" + "a,x\n" * 20).encode("cp1252"), {}, "has a zero byte at line 3"),
        (xlsx([HEADER, *ROWS])[:900], {}, "not a readable xlsx"),
        (parquet(RECORDS)[:-20], {}, "damaged Parquet"),
        (b"\xd0\xcf\x11\xe0", {}, "old or encrypted Excel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_broken_or_ambiguous_is_refused_with_the_cause(content, options, message):
    with pytest.raises(UsageError, match=message):
        read(content, **options)


MONTHS = ["janvier", "février", "mars", "avril", "mai", "juin"]
NO_TEXT = {
    "date": lambda n: f"2024-03-{n % 15 + 13}",
    "local date": lambda n: f"{n % 28 + 1}.{n % 12 + 1}.2024 г.",
    "long date": lambda n: f"Wednesday, September {n % 28 + 1}, 2024",
    "French date": lambda n: f"le {n % 28 + 1} {MONTHS[n % 6]} 2024",
    "Japanese date": lambda n: f"2024年{n % 12 + 1}月{n % 28 + 1}日",
    "timestamp": lambda n: f"2024-03-01T09:{n:02}:00Z",
    "time": lambda n: f"9:{n:02} pm",
    "amount": lambda n: f"1 {n:03},50 €",
    "price": lambda n: f"USD {n}.99",
    "weight": lambda n: f"{n} kg",
    "uuid": lambda n: str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))),
    "order": lambda n: f"Order #{1000 + n}",
    "code": lambda n: f"SKU-{chr(65 + n % 26)}{chr(65 + n // 26)}",
    "phone": lambda n: f"+44 (20) 7946 {n:04}",
    "email": lambda n: f"{chr(97 + n % 26)}nn.{chr(97 + n // 26)}ee@example.com",
    "link": lambda n: f"https://example.com/{chr(97 + n % 26)}/{chr(97 + n // 26)}",
    "status": lambda n: ["open", "in progress", "closed"][n % 3],
    "document": lambda n: f"INV-{n:05}",
}


@pytest.mark.parametrize("name", NO_TEXT)
def test_a_column_of_values_is_the_text_only_if_the_user_says_so(name):
    content = delimited([["id", name, "label"], *([n, NO_TEXT[name](n), "ab"[n % 2]] for n in range(40))])
    with pytest.raises(UsageError, match=rf"no text: .*0 \('id'\), 1 \('{name}'\), 2 \('label'\).*data.text_column"):
        read(content)
    assert read(content, text_column=name).texts["train"][0] == NO_TEXT[name](0)


@pytest.mark.parametrize(
    "text",
    [
        "{word}",
        "I paid {n}.50 for {word} on 3 March",
        "{word} {n} 128GB",
        "WHERE IS MY {WORD}",
        "我买了{n}个苹果但是还没有收到货",
    ],
)
def test_short_texts_and_texts_with_numbers_are_still_texts(text):
    words = [f"{chr(97 + n % 26)}{chr(97 + n // 26)}ple" for n in range(40)]
    texts = [text.format(n=n, word=word, WORD=word.upper()) for n, word in enumerate(words)]
    content = delimited([["id", "entry", "label"], *([n, cell, "ab"[n % 2]] for n, cell in enumerate(texts))])
    assert read(content).texts["train"] == texts


def test_whatever_is_left_out_is_said():
    corpus = read("Title\ntext,label\na,x\nb,\ntext,label\nc,y\n", skip_unlabelled=True)
    assert rows_of(corpus) == [["a", "x"], ["c", "y"]]
    assert all(word in note for word, note in zip(["title", "repeats", "no label"], corpus.notes, strict=True))


def test_a_file_beyond_a_limit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(3 * 10**9)  # reading it would fail on its zero bytes instead
    with pytest.raises(UsageError, match="limit of 2,000 MB"):
        read_corpus(TextData(train=str(tmp_path / "huge.csv")))
    monkeypatch.setattr(corpus_module, "MAX_ROWS", 5)
    with pytest.raises(UsageError, match="limit of 5 rows"):
        read(CLEAN)


@pytest.mark.parametrize(
    "cells",
    [
        ["a, b", "a", "b", ""],
        ["b|a", "a", "b", ""],
        ["['a' 'b']", "a", "b", ""],
        ["['a', 'b']", '["a"]', "['b']", "[]"],
    ],
)
def test_several_labels_in_a_cell_are_found(cells):
    corpus = read(delimited([HEADER, *(["some text", cell] for cell in cells)]))
    assert corpus.is_multilabel and corpus.labels["train"] == [("a", "b"), ("a",), ("b",), ()]


def test_a_label_with_a_comma_stays_one_and_one_label_can_stand_against_the_rest():
    content = delimited([HEADER, ["a", "Bed, bath"], ["b", "Garden"], ["c", "Toys"]])
    assert read(content).labels["train"] == [("Bed, bath",), ("Garden",), ("Toys",)]
    assert read(content, positive_label="Toys").labels["train"] == [("not Toys",), ("not Toys",), ("Toys",)]


@given(sizes=st.lists(st.integers(1, 60), min_size=1, max_size=8), seed=st.integers(0, 9))
def test_a_split_is_seeded_stratified_and_loses_no_row(sizes, seed):
    labels = [(str(label),) for label, size in enumerate(sizes) for _ in range(size)]
    splits = stratified_split(labels, {"val": 0.1, "test": 0.2}, seed)
    assert splits == stratified_split(labels, {"val": 0.1, "test": 0.2}, seed)
    assert sorted(row for rows in splits.values() for row in rows) == list(range(len(labels)))
    assert {labels[row] for row in splits["train"]} == set(labels)
    for label, size in enumerate(sizes):
        assert abs(sum(labels[row] == (str(label),) for row in splits["test"]) - 0.2 * size) <= 1.5
