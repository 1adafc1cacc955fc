"""Chats as a pretrained model's tokens, with the answers marked."""

import re
from itertools import accumulate
from typing import Any

from jinja2 import TemplateError

from easgd.data.readers.examples import Chat

_ANSWER = "\ue000answer\ue000"
"""Of Unicode's private characters, so that no template knows it."""


class ChatError(Exception):
    pass


def render(tokenizer: Any, chat: Chat, asks_for_answer: bool = False) -> str:
    """With the model's own template. Without one, each message is a line, and an answer has the end token."""
    if not tokenizer.chat_template:
        return "".join(m["content"] + (tokenizer.eos_token if m["role"] == "assistant" else "\n") for m in chat)
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=asks_for_answer))
    except TemplateError as error:
        raise ChatError(f"the model's template refuses it ({error})") from None


def encode(tokenizer: Any, text: str) -> Any:
    """A template writes the special tokens itself."""
    return tokenizer(text, add_special_tokens=not tokenizer.chat_template, return_offsets_mapping=True, verbose=False)


def tokenise(tokenizer: Any, chat: Chat) -> tuple[list[int], list[bool]]:
    """The ids, and for each whether it is learned: those of the answers, and the one that ends each.

    Few templates mark their answers. So the chat is rendered again with a stand-in for each, which shows their places.
    """
    answers = [message["content"] for message in chat if message["role"] == "assistant"]
    around = render(tokenizer, [m | {"content": _ANSWER} if m["role"] == "assistant" else m for m in chat]).split(
        _ANSWER
    )
    parts = [part for pair in zip(around, [*answers, ""], strict=False) for part in pair]
    if "".join(parts) != (text := render(tokenizer, chat)):
        raise ChatError("the model's template rewrites an answer, so its tokens cannot be told from the rest")
    encoded, ends = encode(tokenizer, text), list(accumulate(map(len, parts)))
    spans = [(ends[2 * n], _end_of_turn(tokenizer, text, *ends[2 * n + 1 : 2 * n + 3])) for n in range(len(answers))]
    learned = [any(a < stop and b > start for start, stop in spans) for a, b in encoded["offset_mapping"]]
    return encoded["input_ids"], learned


def _end_of_turn(tokenizer: Any, text: str, start: int, stop: int) -> int:
    """Past the special token that follows an answer, or else past the next character."""
    special = re.compile("|".join(re.escape(token.content) for token in tokenizer.added_tokens_decoder.values()))
    found = special.search(text, start, stop)
    return found.end() if found and not text[start : found.start()].strip() else min(stop, start + 1)
