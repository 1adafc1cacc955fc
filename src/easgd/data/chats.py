"""Chats as a pretrained model's tokens, with the answers marked."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np
from jinja2 import TemplateError

from easgd.data import probes
from easgd.data.probes import STAND_IN
from easgd.data.readers.examples import Chat
from easgd.data.readers.messages import ChatError, Message
from easgd.util.errors import UsageError
from easgd.util.extras import import_extra

NO_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + eos_token }}{% endgeneration %}"
    "{% else %}{{ m.content + gap }}{% endif %}{% endfor %}"
)


class ChatFormat:
    """The model's own template decides a chat's text. A model without one gets each message on a line."""

    def __init__(self, tokenizer: Any, generation_stops: Iterable[int] = ()) -> None:
        if tokenizer.eos_token is None:
            raise UsageError("the model's tokenizer has no eos_token, so the model could not learn to end a text")
        self.tokenizer = tokenizer
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._opening = probe["input_ids"][: len(list(takewhile(bool, probe["special_tokens_mask"])))]
        self._known_stops = {tokenizer.eos_token, *filter(None, tokenizer.convert_ids_to_tokens(generation_stops))}
        self.special_tokens = [tokenizer.bos_token, tokenizer.eos_token, sorted(self._known_stops)]

    @cached_property
    def stops(self) -> list[str]:
        """The tokens that end an answer. The template may use one that the model's configuration does not list."""
        turn = [{"role": "user", "content": STAND_IN}, {"role": "assistant", "content": STAND_IN}]
        added = _any_of(token for token in self.tokenizer.get_added_vocab() if token.strip())
        stops = set(self._known_stops)
        for gap in self.render(Chat(2 * turn)).split(STAND_IN)[2::2]:
            if not _any_of(stops).search(gap) and (found := added.search(gap)):
                stops.add(found[0])
        return sorted(stops)

    def render(self, chat: Chat, asks_for_answer: bool = False) -> str:
        return self._apply(chat, self._template(chat), asks_for_answer)[0]

    def opened(self, ids: list[int]) -> list[int]:
        """With what the tokenizer puts before a plain text, such as a BOS token, once."""
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def prompt(self, question: str) -> list[int]:
        """The ids that ask for an answer. A template writes the special tokens itself."""
        ids = self.encode(self.render(Chat([{"role": "user", "content": question}]), asks_for_answer=True))
        return ids if self.tokenizer.chat_template else self.opened(ids)

    def tokenise(self, chat: Chat) -> tuple[list[int], list[range], list[str]]:
        """The ids, the places of each learned answer with its stop token, and what the template has left out."""
        chat = replace(chat, messages=[self._fitted(message, chat.is_continuation) for message in chat.messages])
        text = self.render(chat)
        left_out = list(probes.left_out(self.render, chat, text))
        text, spans = self._with_answers(chat, text)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = self.opened(encoded["input_ids"]) if self._template(chat) == NO_TEMPLATE else encoded["input_ids"]
        starts, ends = np.array(encoded["offset_mapping"]).T
        places = [np.flatnonzero((starts < stop) & (ends > start)) + len(ids) - len(starts) for start, stop in spans]
        return ids, [range(answer[0], answer[-1] + 1) for answer in places], left_out

    @cached_property
    def _stop(self) -> re.Pattern[str]:
        return _any_of(self.stops)

    @cached_property
    def _training_template(self) -> Any:
        """TRL keeps copies of the common models' templates with their answers marked."""
        library = import_extra("trl.chat_template_utils", "hf", "A chat")
        with suppress(ValueError, TypeError, TemplateError):
            return library.get_training_chat_template(self.tokenizer)
        return None

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        return probes.takes_arguments_as_text(self.render)

    def _template(self, chat: Chat) -> str:
        if chat.is_continuation or not self.tokenizer.chat_template:
            return NO_TEMPLATE
        return str(self.tokenizer.get_chat_template(tools=chat.variables.get("tools")))

    def _apply(self, chat: Chat, template: str, asks_for_answer: bool = False) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the spans that the template has marked with `{% generation %}`."""
        variables = self.tokenizer.special_tokens_map | chat.variables
        if template == NO_TEMPLATE:
            variables["gap"] = "" if chat.is_continuation else "\n"
        try:
            # This is what `apply_chat_template` calls. That would give the marks by token, and not by answer.
            texts, spans = import_extra("transformers.utils.chat_template_utils", "hf", "A chat").render_jinja_template(
                [chat.messages],
                chat_template=template,
                add_generation_prompt=asks_for_answer,
                return_assistant_tokens_mask="endgeneration" in template,
                **variables,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise ChatError(f"the model's template refuses it ({error})") from error
        return texts[0], spans[0] if spans else []

    def _fitted(self, message: Message, is_continuation: bool) -> Message:
        """Without special tokens that the file has written where the template writes them too."""
        if is_continuation and message["role"] == "user":
            return message  # it may be a chat that its maker has rendered, whose own tokens must stay
        ends = re.escape(self.tokenizer.eos_token) if is_continuation else self._stop.pattern
        content = re.sub(rf"(?:(?:{ends})\s*)+\Z", "", message["content"].removeprefix(self.tokenizer.bos_token or ""))
        if "tool_calls" in message and self._takes_arguments_as_text:
            message = probes.with_arguments(message, partial(json.dumps, ensure_ascii=False))
        return message | {"content": content}

    def _with_answers(self, chat: Chat, text: str) -> tuple[str, list[tuple[int, int]]]:
        """The text with an end token after each learned answer that lacks a stop token, and the answers' spans."""
        marks = self._marks(chat, text)
        ended = text
        spans = []
        for place in [place for place, message in enumerate(chat.messages) if is_learned(message)]:
            start, stop = marks.get(place, (0, 0))
            end = stop and self._past_stop_token(text, len(text[:stop].rstrip()) - 1, stop)
            if not end:
                start, body_end, stop = probes.locate_answer(self.render, chat, text, place)
                end = self._past_stop_token(text, body_end, stop)
            added = len(ended) - len(text)
            if not end:
                ended = ended[: stop + added] + self.tokenizer.eos_token + text[stop:]
                end = stop + len(self.tokenizer.eos_token)
            spans.append((start + added, end + added))
        return ended, spans

    def _past_stop_token(self, text: str, earliest: int, latest: int) -> int | None:
        """The end of the first one that reaches past `earliest`, if only space lies between `latest` and it."""
        found = next((token for token in self._stop.finditer(text) if token.end() > earliest), None)
        return found.end() if found and not text[latest : found.start()].strip() else None

    def _marks(self, chat: Chat, text: str) -> dict[int, tuple[int, int]]:
        """By the answer's place in the chat, where the template or TRL's copy of it marks each answer once."""
        places = [place for place, message in enumerate(chat.messages) if message["role"] == "assistant"]
        own = self._template(chat)
        if template := own if "endgeneration" in own else self._training_template:
            with suppress(ChatError):
                marked, spans = self._apply(chat, template)
                # The copy may give another text, for example by keeping the reasoning of earlier turns.
                if marked == text and len(spans) == len(places):
                    return dict(zip(places, spans, strict=True))
        return {}


def is_learned(message: Message) -> bool:
    has_body = message["content"].strip() or message.get("tool_calls")
    return bool(message["role"] == "assistant" and has_body and message.get("weight", 1))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
