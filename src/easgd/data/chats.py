"""Chats as a pretrained model's tokens, with the answers marked."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from jinja2 import TemplateError

from easgd.data.readers.examples import Chat
from easgd.data.readers.messages import ChatError, Message
from easgd.util.errors import UsageError
from easgd.util.extras import import_extra

STAND_IN = "\ue000"
"""One of Unicode's private characters, which no template or answer has."""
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
        chat = replace(chat, messages=[self._fitted(message) for message in chat.messages])
        text = self.render(chat)
        left_out = list(self._left_out(chat, text))
        spans: list[tuple[int, int]] = []
        added = 0
        for start, body_end, stop in self._answers(chat, text):
            found = next((m for m in self._stop.finditer(text, start + added) if m.end() > body_end + added), None)
            if found and not text[stop + added : found.start()].strip():
                spans.append((start + added, found.end()))
            else:
                end = self.tokenizer.eos_token
                text = text[: stop + added] + end + text[stop + added :]
                spans.append((start + added, stop + added + len(end)))
                added += len(end)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = self.opened(encoded["input_ids"]) if self._template(chat) == NO_TEMPLATE else encoded["input_ids"]
        starts, ends = np.array(encoded["offset_mapping"]).T
        places = [np.flatnonzero((starts < stop) & (ends > start)) + len(ids) - len(starts) for start, stop in spans]
        return ids, [range(answer[0], answer[-1] + 1) for answer in places], left_out

    @cached_property
    def _stop(self) -> re.Pattern[str]:
        return _any_of(self.stops)

    @cached_property
    def _training_template(self) -> str | None:
        """TRL keeps copies of the common models' templates with their answers marked."""
        try:
            library = import_extra("trl.chat_template_utils", "hf", "A chat")
            return library.get_training_chat_template(self.tokenizer)  # type: ignore[no-any-return]
        except UsageError:
            raise
        except (ValueError, TypeError, TemplateError):
            return None

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """transformers gives a call's arguments as a record, but some templates were written for OpenAI's text."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
        turns: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return "{'a': 1}" in self.render(Chat(turns))
        except ChatError as error:
            return isinstance(error.__cause__, TypeError)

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

    def _fitted(self, message: Message) -> Message:
        """Without special tokens that the file has written where the template writes them too."""
        content = message["content"].removeprefix(self.tokenizer.bos_token or "")
        if message["role"] == "assistant":
            content = re.sub(rf"(?:{self._stop.pattern})\s*\Z", "", content)
        fitted = message | {"content": content}
        if "tool_calls" in message and self._takes_arguments_as_text:
            fitted["tool_calls"] = [
                _with_arguments(call, json.dumps(call["function"]["arguments"], ensure_ascii=False))
                for call in message["tool_calls"]
            ]
        return fitted

    def _answers(self, chat: Chat, text: str) -> list[tuple[int, int, int]]:
        """For each learned answer: its start, the end of its own text, and the end of what closes it."""
        places = [place for place, message in enumerate(chat.messages) if message["role"] == "assistant"]
        template = self._template(chat)
        if "endgeneration" not in template:
            template = self._training_template or ""
        try:
            marked, spans = self._apply(chat, template) if template else ("", [])
        except ChatError:
            marked, spans = "", []
        # TRL's copy may differ from the model's template, for example by keeping the reasoning of earlier turns.
        if marked == text and len(spans) == len(places):
            stops = [len(text[:stop].rstrip()) for _, stop in spans]
            found = {place: (span[0], stop - 1, stop) for place, span, stop in zip(places, spans, stops, strict=True)}
            return [found[place] for place in places if is_learned(chat.messages[place])]
        return [self._locate(chat, text, place) for place in places if is_learned(chat.messages[place])]

    def _locate(self, chat: Chat, text: str, place: int) -> tuple[int, int, int]:
        """Where no marks tell, an answer is the part of the text that changes when the answer does.

        The text of the first messages need not be the start of the whole: templates drop earlier reasoning, or move
        the system prompt to the last question.
        """

        def render(messages: list[Message], asks_for_answer: bool = False) -> str:
            return self.render(replace(chat, messages=messages), asks_for_answer)

        before, answer, after = chat.messages[:place], chat.messages[place], chat.messages[place + 1 :]
        prompt = render(before, asks_for_answer=True) if before else ""
        if prompt and text.startswith(prompt) and prompt != render(before):
            start = len(prompt)
        else:
            start = len(_common_prefix(text, render([*before, {"role": "assistant", "content": STAND_IN}, *after])))
        changed = answer | {"content": answer["content"] + STAND_IN}
        if calls := answer.get("tool_calls"):  # they stay, since their results may be written with their names
            arguments = STAND_IN if self._takes_arguments_as_text else {STAND_IN: STAND_IN}
            changed = answer | {"tool_calls": [_with_arguments(call, arguments) for call in calls]}
        body_end = len(text) - len(_common_suffix(text, render([*before, changed, *after])))
        if body_end <= start:
            raise ChatError(f"the model's template leaves out message {place + 1}, which is an answer")
        closing = _common_suffix(render([*before, answer]), render([*before, changed]))
        return start, body_end, body_end + len(_common_prefix(closing, text[body_end:]).rstrip())

    def _left_out(self, chat: Chat, text: str) -> Iterator[str]:
        """A template passes over whatever it does not know. So a field is unused if the text is the same without it."""
        squeezed = "".join(text.split())
        for message in chat.messages:
            spellings = message["content"], json.dumps(message["content"], ensure_ascii=False)[1:-1]
            if not any("".join(spelling.split()) in squeezed for spelling in spellings):
                kind = "<think> reasoning" if "</think>" in message["content"] else "text"
                yield f"{kind} of the role {message['role']!r}"
        for name in chat.variables:
            if text == self.render(replace(chat, variables=_without(chat.variables, name))):
                yield repr(name) if name == "tools" else f"{name!r} in chat_template_kwargs"
        for place, message in enumerate(chat.messages):
            # Most templates match a result to its call by their order, and need neither its id nor its name.
            own = {"assistant": ("weight",), "tool": ("tool_call_id", "name")}.get(message["role"], ())
            for name in [name for name in message if name not in ("role", "content", *own) and message[name] != ""]:
                messages = [*chat.messages[:place], _without(message, name), *chat.messages[place + 1 :]]
                try:
                    is_unused = text == self.render(replace(chat, messages=messages))
                except ChatError:
                    is_unused = False
                if is_unused and name == "tool_calls":
                    raise ChatError("the model has no chat template that writes its tool_calls; choose another model")
                yield from [f"the field {name!r} of a message"] * is_unused


def is_learned(message: Message) -> bool:
    has_body = message["content"].strip() or message.get("tool_calls")
    return bool(message["role"] == "assistant" and has_body and message.get("weight", 1))


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _common_prefix(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071


def _common_suffix(one: str, other: str) -> str:
    return _common_prefix(one[::-1], other[::-1])[::-1]


def _with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def _without(record: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key != name}
