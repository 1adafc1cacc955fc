"""A corpus for `+experiment=gpt`: its files, its tokens and its cache."""

import bz2
import gzip
import json
import lzma
import unicodedata

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from easgd.data import token_stream
from easgd.data.readers import documents
from easgd.data.token_stream import END_OF_TEXT, Documents, learn_vocabulary, load_streams
from easgd.util.errors import UsageError

TEXTS = ["the quick brown fox, naïve,\n\n  jumps over the lazy dog\n" * 30, 'a "second" text, déjà vu\nin two lines']
TOKENIZER = learn_vocabulary([*TEXTS, "a  b   c \n \n\n\n'll"] * 2, 400)


def streams(name, **settings):
    return load_streams(Documents(train=str(name), **settings), 300)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def decoded(loaded):
    return loaded.tokenizer.decode(loaded.tokens["train"].tolist(), skip_special_tokens=False)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "texts" / "more").mkdir(parents=True)
    for name, text in zip(["a.txt", "more/b.MD"], TEXTS, strict=True):
        (tmp_path / "texts" / name).write_text(text)
    return tmp_path / "texts"


@given(text=st.text(" \n\tab'lé世", max_size=200))
def test_cutting_a_text_into_pieces_changes_no_token(text):
    text = " a".join(text[start : start + 5] for start in range(0, len(text), 5))  # a word ends in every block
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "PIECE_CHARACTERS", 32)
        pieces = list(
            documents._pieces(
                (text[start : start + 32] for start in range(0, len(text), 32)), documents.UP_TO_LAST_WORD_END
            )
        )
    ids = [token for piece in pieces for token in TOKENIZER.encode(piece).ids]
    assert ids == TOKENIZER.encode(text).ids and TOKENIZER.decode(ids) == text and len(pieces) >= len(text) // 64


def test_a_folder_a_pattern_and_tables_give_the_same_documents(folder, tmp_path):
    (folder / ".git").mkdir()
    for name in (".git/HEAD.txt", "._a.txt", "empty.txt"):
        (folder / name).write_text("hidden" * ("empty" not in name))
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"id": 7, "text": text}) for text in ["", *TEXTS]))
    quoted = ['"' + text.replace('"', '""').replace("\n", "\r\n") + '"' for text in TEXTS]
    (tmp_path / "rows.csv").write_text(f"id,story\r\n1,{quoted[0]}\r\n2,{quoted[1]}\r\n", newline="")
    whole = streams(folder)
    assert decoded(whole) == END_OF_TEXT.join([*TEXTS, ""]) and isinstance(whole.tokens["train"], np.memmap)
    others = [streams(folder / "**"), streams(tmp_path / "rows.jsonl"), streams(tmp_path / "rows.csv", text_column=1)]
    assert {other.fingerprint for other in others} == {whole.fingerprint}


@pytest.mark.parametrize(
    ("encoding", "line_end", "form"), [("utf-8-sig", "\r\n", "NFC"), ("utf-16", "\r", "NFD"), ("cp1252", "\r\n", "NFC")]
)
def test_a_file_gives_the_same_tokens_however_it_was_saved(folder, monkeypatch, encoding, line_end, form):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 64)
    (folder / "saved").write_bytes(unicodedata.normalize(form, TEXTS[0]).replace("\n", line_end).encode(encoding))
    assert streams(folder / "saved").fingerprint == streams(folder / "a.txt").fingerprint


@pytest.mark.parametrize(
    ("suffix", "pack"), {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}.items()
)
def test_compressed_shards_give_the_same_tokens(folder, tmp_path, suffix, pack):
    (shards := tmp_path / "shards").mkdir()
    lines = [json.dumps({"text": text}).encode() + b"\n" for text in TEXTS]
    (shards / f"0.jsonl.{suffix}").write_bytes(b"".join(map(pack, lines)))
    (shards / f"1.jsonl.{suffix}").write_bytes(pack(b""))
    assert streams(shards).fingerprint == streams(folder).fingerprint
    (shards / "0.jsonl").write_bytes(b"".join(lines))  # unpacked beside its archive
    assert streams(shards).fingerprint == streams(folder).fingerprint


def test_what_was_guessed_or_left_out_is_said_also_from_the_cache(folder):
    (folder / "picture.png").write_bytes(b"\0")
    (folder / "old.txt").write_bytes(TEXTS[0].encode("cp1252"))
    for _ in range(2):
        left_out, guessed = streams(folder).notes
        assert "picture.png, which are left out" in left_out and "old.txt" in guessed and "read as cp1252" in guessed
    (folder / "picture.png").unlink()
    assert streams(folder).notes == [guessed]


def test_a_guessed_column_is_named_once_and_empty_shards_and_descriptions_do_no_harm(tmp_path):
    for shard in ("0.jsonl", "1.jsonl", "info.json"):
        (tmp_path / shard).write_text(json.dumps({"question": "Why is that?", "answer": "It just is."}))
    (tmp_path / "2.jsonl").touch()
    left_out, guessed, empty = streams(tmp_path).notes
    assert "has 1 empty file(s)" in empty
    assert "info.json, which are left out" in left_out and "only the column 'question' is read" in guessed
    assert decoded(streams(tmp_path, text_column="answer")) == f"It just is.{END_OF_TEXT}" * 2


def test_it_is_tokenised_once_and_again_after_an_edit_or_damage(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tokenise, calls = token_stream._tokenise, []
    monkeypatch.setattr(token_stream, "_tokenise", lambda *args: calls.append(tokenise(*args)))
    first = streams(folder).fingerprint
    assert (streams(folder).fingerprint, len(calls)) == (first, 1)
    (cached,) = tmp_path.glob("cache/easgd/*/train.bin")
    cached.write_bytes(b"\0\0")
    assert (streams(folder).fingerprint, len(calls)) == (first, 2)
    (folder / "a.txt").write_text(TEXTS[0].replace("fox", "cat"))
    assert "cat" in decoded(streams(folder)) and len(calls) == 3


def test_a_large_corpus_gives_its_vocabulary_an_even_sample(monkeypatch):
    monkeypatch.setattr(token_stream, "VOCABULARY_CHARACTERS", 30)
    assert token_stream._even_sample(f"{number:03}" for number in range(100)) == [f"{n:03}" for n in range(0, 100, 16)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("texts/none-*", None, "matches no file"),
        ("texts/none.txt", None, "cannot be read: No such file"),
        ("code", None, "has no file that ends in .txt"),
        ("empty.txt", b"", "holds no text"),
        ("corpus.gz", gzip.compress(b"text", mtime=0)[:-4], "is damaged or cut short"),
        ("corpus.zst", zstd(b"text" * 99)[:-4], "is damaged or cut short"),
        ("rows.jsonl", b'{"text": "a"}\n{"text": \n', "is not valid JSON at line 2"),
    ],
)
def test_what_cannot_be_used_is_refused_with_the_cause(folder, tmp_path, name, content, message):
    (tmp_path / "code").mkdir()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        streams(tmp_path / name)


def test_a_held_out_file_within_the_training_folder_is_refused(folder):
    with pytest.raises(UsageError, match=r"data.val=.*a.txt is also part of data.train"):
        streams(folder, val=str(folder / "a.txt"))
