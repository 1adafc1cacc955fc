"""Pretrained word vectors, from a GloVe or word2vec text file."""

from collections.abc import Container

import torch
from torch import Tensor

from easgd.data.readers.encoding import find_encoding
from easgd.data.readers.names import is_number
from easgd.data.readers.source import Source
from easgd.data.tokens import normalise

MAX_VECTOR_BYTES = 10e9


def read_vectors(source: Source, wanted: Container[str], leading: int) -> dict[str, Tensor]:
    """Those of the `wanted` words and the file's first `leading`. Of "The" and "the", the earlier is taken."""
    vectors: dict[str, Tensor] = {}
    size = seen = declared = 0
    with source.open(find_encoding(source, None)) as file:
        for number, line in enumerate(file, 1):
            fields = line.replace("\t", " ").strip(" \n").split(" ")
            fields = [field for field in fields if field] if "" in fields else fields
            is_word2vec_header = not seen and len(fields) == 2 and all(map(str.isdecimal, fields))
            if not fields or is_word2vec_header:
                declared = int(fields[0]) if fields else declared
                continue
            size, seen = size or len(fields) - 1, seen + 1
            # A few of GloVe's words have spaces in them, so the numbers are counted from the end.
            if size == 0 or len(fields) <= size or (len(fields) > size + 1 and is_number(fields[-size - 1])):
                expected = f"a word and {size} numbers" if size else "a word and its numbers, separated by spaces"
                raise source.error(f"has {len(fields)} field(s) at line {number}, instead of {expected}")
            word = normalise(" ".join(fields[:-size]))
            if word not in vectors and (seen <= leading or word in wanted):
                try:
                    vectors[word] = torch.tensor(list(map(float, fields[-size:])))
                except ValueError as error:
                    raise source.error(f"has something other than a number at line {number} ({error})") from None
                if not vectors[word].isfinite().all():
                    raise source.error(f"has a number that is not finite at line {number}")
    if seen < declared:
        source.note(f"has {seen:,} of the {declared:,} words that its first line promises; it may be cut short")
    if not any(word in wanted for word in vectors):
        raise source.error("has a vector for none of the training data's words")
    return vectors
