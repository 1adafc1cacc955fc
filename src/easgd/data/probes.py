"""What a chat template does with a part of a chat, found by rendering the chat again with that part changed."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from easgd.data.readers.examples import Chat
from easgd.data.readers.messages import ChatError, Message

STAND_IN = "\ue000"
"""One of Unicode's private characters, which no template or answer has."""

Render = Callable[..., str]
"""`ChatFormat.render`."""


def locate_answer(render: Render, chat: Chat, text: str, place: int) -> tuple[int, int, int]:
    """The start of the answer at that place, the end of its own text, and the end of what closes it.

    The text of the first messages need not be the start of the whole: templates drop earlier reasoning, or move the
    system prompt to the last question.
    """

    def text_of(*messages: Message, asks_for_answer: bool = False) -> str:
        return render(replace(chat, messages=list(messages)), asks_for_answer)

    before = chat.messages[:place]
    answer = chat.messages[place]
    after = chat.messages[place + 1 :]
    prompt = text_of(*before, asks_for_answer=True) if before else ""
    if prompt and text.startswith(prompt) and prompt != text_of(*before):
        start = len(prompt)
    else:
        start = len(_common_prefix(text, text_of(*before, {"role": "assistant", "content": STAND_IN}, *after)))
    if "tool_calls" in answer:  # they stay, since their results may be written with their names
        changed = with_arguments(answer, lambda old: STAND_IN if isinstance(old, str) else {STAND_IN: STAND_IN})
    else:
        changed = answer | {"content": answer["content"] + STAND_IN}
    body_end = len(text) - len(_common_suffix(text, text_of(*before, changed, *after)))
    if body_end <= start:
        raise ChatError(f"the model's template leaves out message {place + 1}, which is an answer")
    closing = _common_suffix(text_of(*before, answer), text_of(*before, changed))
    return start, body_end, body_end + len(_common_prefix(closing, text[body_end:]).rstrip())


def left_out(render: Render, chat: Chat, text: str) -> Iterator[str]:
    """A template passes over whatever it does not know. So a field is unused if the text is the same without it."""

    def is_same(**changes: Any) -> bool:
        with suppress(ChatError):
            return text == render(replace(chat, **changes))
        return False

    for name in chat.variables:
        if is_same(variables=_without(chat.variables, name)):
            yield repr(name) if name == "tools" else f"{name!r} in chat_template_kwargs"
    squeezed = "".join(text.split())
    for place, message in enumerate(chat.messages):
        spellings = message["content"], json.dumps(message["content"], ensure_ascii=False)[1:-1]
        if not any("".join(spelling.split()) in squeezed for spelling in spellings):
            yield f"{'<think> reasoning' if '</think>' in spellings[0] else 'text'} of the role {message['role']!r}"
        # Most templates match a result to its call by their order, and need neither its id nor its name.
        exempt = {"assistant": ["weight"], "tool": ["tool_call_id", "name"]}.get(message["role"], [])
        for name in [name for name in message if name not in ("role", "content", *exempt) and message[name] != ""]:
            if is_same(messages=[*chat.messages[:place], _without(message, name), *chat.messages[place + 1 :]]):
                if name == "tool_calls":
                    raise ChatError("the model's chat template does not write tool_calls; choose another model")
                yield f"the field {name!r} of a message"


def takes_arguments_as_text(render: Render) -> bool:
    """transformers gives a call's arguments as a record, but some templates were written for OpenAI's JSON text."""
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    try:
        return "{'a': 1}" in render(Chat([{"role": "user", "content": "a"}, answer]))
    except ChatError as error:
        return isinstance(error.__cause__, TypeError)


def with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _common_prefix(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071


def _common_suffix(one: str, other: str) -> str:
    return _common_prefix(one[::-1], other[::-1])[::-1]


def _without(record: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key != name}
