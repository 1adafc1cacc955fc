"""Which encoding a text file has."""

import codecs
import re

import chardet

from easgd.data.readers.source import Source

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# What spreadsheets write by default. Rarer encodings would only attract wrong guesses.
CODE_PAGES = [*(f"cp{page}" for page in (*range(1250, 1257), 874, 932, 949, 950)), "gb18030", "euc_jp"]
PRIORS = {"Windows-1252": 2.5}
"""It is the commonest by far, and text with few accents suits its neighbours about as well."""
MIN_CONFIDENCE = 0.003
"""Below this, the text is like no language in any of them. Reading it as UTF-8 then fails, and names the line."""
BLOCK = 2**16


def find_encoding(source: Source, given: str | None) -> str:
    """The given encoding, or else the one that chardet finds. The whole file decodes in it."""
    advice = source.option("encoding", "NAME")
    line = 1
    try:
        encoding = codecs.lookup(given or _detect(source)).name
        with source.open(encoding, errors="surrogateescape") as file:
            while block := file.read(BLOCK):
                if fault := re.search("[\0\udc80-\udcff]", block):
                    line += block.count("\n", 0, fault.start())
                    problem = "has a zero byte" if fault[0] == "\0" else f"is not {encoding}"
                    raise source.error(f"{problem} at line {line}; mend that line, or name the encoding with {advice}")
                line += block.count("\n")
    except LookupError:
        raise source.error(f"cannot be read: {source.option('encoding', str(given))} is not a text encoding") from None
    except UnicodeError as error:
        raise source.error(f"is not {encoding} ({error}); name the encoding with {advice}") from None
    return "utf-8-sig" if encoding == "utf-8" else encoding


def _detect(source: Source) -> str:
    sample = b""
    with source.open() as file:
        # After the first lines, only zeros and bytes beyond ASCII tell encodings apart, and they may lie deep.
        while len(sample) <= BLOCK and (line := file.readline(BLOCK)):
            sample += line if len(sample) < 100 or not line.isascii() or 0 in line else b""
    # A code page would garble all of a UTF-8 file that has one damaged byte.
    marks = re.findall(r"[^\0-\x7f]", sample.decode(errors="replace"))
    candidates = UNICODE + (CODE_PAGES if 2 * marks.count("\ufffd") > len(marks) else [])
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, max_bytes=BLOCK, include_encodings=candidates, no_match_encoding="utf-8"
    )
    found = max(guesses, key=lambda guess: guess["confidence"] * PRIORS.get(guess["encoding"] or "", 1))
    encoding = codecs.lookup((found["confidence"] >= MIN_CONFIDENCE and found["encoding"]) or "utf-8").name
    if encoding not in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        parts = re.findall(r"(?s).{1,40}", sample.decode(encoding, "replace"))
        example = max(parts, key=lambda part: len(part.encode()) - len(part))
        source.note(f"is read as {encoding}: {example!r}. If that is wrong, set {source.option('encoding', 'NAME')}")
    return encoding
