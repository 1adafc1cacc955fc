"""Which encoding a text file has."""

import codecs
import re
import unicodedata

from charset_normalizer import from_bytes

from easgd.data.readers.source import Source

BLOCK_BYTES = 2**20
# UTF-32's marks come first, because its little-endian one begins with UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# What spreadsheets write by default outside western Europe. Rarer encodings would only attract wrong guesses.
REGIONAL = ["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949", "cp950", "euc_jp"]


def find_encoding(source: Source, given: str | None) -> str:
    """An encoding in which the whole file decodes. A guess is noted."""
    with source.path.open("rb") as file:
        head = file.read(4096)
    marked = next((found for mark, found in MARKS.items() if head.startswith(mark)), None)
    encoding = given or marked or _unmarked_utf16(head) or "utf-8"
    try:
        b"text".decode(encoding, "ignore")
    except (LookupError, UnicodeError):
        raise source.error(f"cannot be read: {source.option('encoding', encoding)} is not a text encoding") from None
    if (fault := _first_fault(source, encoding)) is None:
        return marked if marked and marked.startswith(codecs.lookup(encoding).name) else encoding
    line, block = fault
    advice = source.option("encoding", "NAME")
    if encoding == "utf-8" and not given and (guess := _guess(block)) and _first_fault(source, guess) is None:
        example = re.findall(r".{0,15}[^\x00-\x7f].{0,15}", block.decode(guess, "replace"))[0]
        source.note(f"is not UTF-8 at line {line}, and is read as {guess}: {example!r}. If that is wrong, set {advice}")
        return guess
    raise source.error(f"is not {encoding} at line {line}; mend that line, or name the encoding with {advice}")


def read_text(source: Source, given: str | None) -> str:
    """The whole file, with one spelling of line ends and of accents."""
    return unicodedata.normalize("NFC", source.path.read_text(find_encoding(source, given)))


def _unmarked_utf16(head: bytes) -> str | None:
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and 8 * min(even, odd) < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_fault(source: Source, encoding: str) -> tuple[int, bytes] | None:
    """The line at which decoding fails, and the bytes around it."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with source.path.open("rb") as file:
        while True:
            block = file.read(BLOCK_BYTES)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                return line + block.count(b"\n", 0, getattr(error, "start", 0)), block
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                advice = source.option("encoding", "NAME")
                raise source.error(
                    f"has a zero byte at line {line}, so it is not {encoding} text; if it is text, set {advice}"
                )
            if not block:
                return None
            line += text.count("\n")


def _guess(block: bytes) -> str | None:
    text = block.decode("utf-8", "replace")
    broken = text.count("\ufffd")
    if len(re.findall(r"[^\x00-\x7f]", text)) - broken >= broken:
        return None  # UTF-8 with a damaged spot, or two encodings in one file
    # Western text has its accents one or two at a time, where other scripts have whole words of such bytes.
    runs = re.findall(rb"[\x80-\xff]+", block)
    if sum(len(run) for run in runs if len(run) > 2) < sum(map(len, runs)) / 3:
        # As cp1252 these are signs such as ³ and ¹, which no word has inside it.
        return "cp1250" if re.search(rb"[a-z][\xb3\xb9\xbf\x9f][a-z]", block) else "cp1252"
    best = from_bytes(block[: block.rfind(b"\n") + 1 or None], cp_isolation=REGIONAL).best()
    return best.encoding if best else None
