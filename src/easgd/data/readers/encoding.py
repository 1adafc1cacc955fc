"""Which encoding a text file has."""

import codecs
import re
import unicodedata

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from easgd.data.readers.source import Source

BLOCK_BYTES = 2**15
# What spreadsheets write by default. Rarer encodings would only attract wrong guesses.
CODE_PAGES = [*(f"cp{page}" for page in (*range(1250, 1257), 874, 932, 949, 950)), "gb18030", "euc_jp"]
USUAL = "cp1252"  # it wins wherever it fits: on text with few accents, the library often prefers a wrong one
MAX_CHAOS = 0.2  # the library's own limit for what may be text


def find_encoding(source: Source, given: str | None) -> str:
    """An encoding in which the whole file decodes: the given one, its mark's or UTF-8, or else a guess, with a note."""
    with source.path.open("rb") as file:
        head = file.read(BLOCK_BYTES)
    known = given or (None if head[:4].isascii() else identify_sig_or_bom(head)[0])  # UTF-7's mark is plain text
    try:
        b"text".decode(encoding := codecs.lookup(known or "utf-8").name, "ignore")
    except (LookupError, UnicodeError):
        raise source.error(f"cannot be read: {source.option('encoding', str(given))} is not a text encoding") from None
    if not (fault := _first_fault(source, encoding)):
        return "utf-8-sig" if encoding == "utf-8" else encoding
    advice = source.option("encoding", "NAME")
    readings = {} if known else _readings(source, head)
    guess = USUAL if USUAL in readings else next(iter(readings)) if len(readings) == 1 else None
    if rivals := " or ".join(f"{name} ({example!r})" for name, example in readings.items() if name != guess):
        advice += f"; it may be {rivals}"
    if guess is None or (later := _first_fault(source, guess)):
        raise source.error(f"{later if guess else fault}; mend that line, or name the encoding with {advice}")
    source.note(f"{fault}, and is read as {guess}: {readings[guess]!r}. If that is wrong, set {advice}")
    return guess


def read_text(source: Source, given: str | None) -> str:
    """The whole file, with one spelling of line ends and of accents."""
    return unicodedata.normalize("NFC", source.path.read_text(find_encoding(source, given)))


def _first_fault(source: Source, encoding: str) -> str | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with source.path.open("rb") as file:
        while True:
            block = file.read(BLOCK_BYTES)
            try:
                text, zero, _ = decoder.decode(block, final=not block).partition("\0")
            except UnicodeError as error:
                line += block.count(b"\n", 0, getattr(error, "start", 0))
                return f"is not {encoding} at line {line}"
            line += text.count("\n")
            if zero or not block:
                return f"has a zero byte at line {line}" if zero else None


def _readings(source: Source, head: bytes) -> dict[str, str]:
    """The encodings that the library finds likeliest, each with an example of the text that it gives."""
    is_wide = head.count(0) > len(head) / 10  # or any file with one stray zero could pass for Chinese in UTF-16
    sample, names = (head, ["utf_16_le", "utf_16_be"]) if is_wide else (_lines_beyond_ascii(source), CODE_PAGES)
    text = sample.decode("utf-8", "replace")
    if not is_wide and len(re.findall(r"[^\x00-\x7f]", text)) >= 2 * text.count("\ufffd"):
        return {}  # mostly sound UTF-8, so it is damaged, and any code page would garble the rest
    # A mean over many chunks with no threshold, or one odd line would rule out the right reading.
    matches = from_bytes(sample, len(sample) // 600 or 1, threshold=9, cp_isolation=names, preemptive_behaviour=False)
    limit = MAX_CHAOS if is_wide or text.count("\ufffd") > 4 else 9  # a few bytes are too few to rule anything out
    fits = {USUAL if USUAL in m.could_be_from_charset else m.encoding: m for m in matches if m.chaos <= limit}
    return {
        name: max(re.findall(r"(?s).{1,40}", str(match)), key=lambda part: len(part.encode()) - len(part))
        for name, match in fits.items()
        if (match.chaos <= fits[USUAL].chaos if USUAL in fits else not matches[0] < match)
    }


def _lines_beyond_ascii(source: Source) -> bytes:
    """Only these tell code pages apart, and the first may lie deep in a large file."""
    sample = b""
    with source.path.open("rb") as file:
        while line := file.readline(BLOCK_BYTES):
            if not line.isascii() and len(sample := sample + line) >= BLOCK_BYTES:
                return sample.rstrip(bytes(range(0x30, 256))) or sample  # no character spans a byte below 0x30
    return sample
