"""Brings OpenAI's, ShareGPT's and Alpaca's records to the one form that chat templates take."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshwright.conf.errors import ConfigError

CHAT_FIELDS = (("messages",), ("conversations",), ("instruction", "output"))
OPTIONAL_FIELDS = ("tools", "system", "input", "history")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **{"human": "user", "observation": "tool", "function": "tool", "function_response": "tool"},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
}

Message = dict[str, Any]


class Chat(NamedTuple):
    where: str
    messages: list[Message]
    tools: list[Any] | None = None


def is_chat(record: Mapping[str, Any]) -> bool:
    return any(all(field in record for field in fields) for fields in CHAT_FIELDS)


def chat_of(where: str, record: Mapping[str, Any]) -> Chat | None:
    """None if it is empty."""
    if not is_chat(record):
        raise ConfigError(
            f"{where} is not a chat: it has {repr(list(record))[:200]}, and needs 'messages', 'conversations', or "
            "'instruction' and 'output'."
        )
    turns = _list(where, "messages", record.get("messages") or record.get("conversations")) or _alpaca(where, record)
    messages = [_message(where, turn) for turn in turns]
    if messages and messages[0]["role"] != "system" and (system := text_of(where, "system", record.get("system"))):
        messages.insert(0, {"role": "system", "content": system})
    return Chat(where, messages, _list(where, "tools", record.get("tools")) or None) if messages else None


def text_of(where: str, field: str, value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ConfigError(f"{where} has a value of type {type(value).__name__} in '{field}', where text is needed.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"{where} has half of a surrogate pair in '{field}'. Remove that escape.") from None
    return value


def _list(where: str, field: str, value: Any) -> list[Any]:
    """A table's cell holds it as JSON."""
    if not isinstance(value := _parsed(value or []), list):
        raise ConfigError(f"{where} has a value of type {type(value).__name__} in '{field}', where a list is needed.")
    return value


def _parsed(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _alpaca(where: str, record: Mapping[str, Any]) -> list[Message]:
    instruction, given, output = (text_of(where, key, record.get(key)) for key in ("instruction", "input", "output"))
    if not (instruction or given or output):
        return []
    earlier = (
        text for pair in _list(where, "history", record.get("history")) for text in _list(where, "history", pair)
    )
    texts = [*earlier, "\n\n".join(filter(None, (instruction, given))), output]
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def _message(where: str, turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise ConfigError(f'{where} has a turn that is not an object, as {{"role": "user", "content": "..."}} is.')
    turn = {key: item for key, item in turn.items() if item is not None}  # Parquet fills in the absent ones
    speaker, content = turn.pop("role", turn.pop("from", None)), turn.pop("content", turn.pop("value", None))
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise ConfigError(f"{where} has the role {speaker!r}. Use system, user, assistant or tool.")
    if speaker == "function_call":
        content, turn["tool_calls"] = "", calls if isinstance(calls := _parsed(content), list) else [calls]
    elif "function_call" in turn:
        turn["tool_calls"] = [turn.pop("function_call")]
    if content is None and not turn.get("tool_calls"):
        raise ConfigError(f"{where} has a turn of the {role} with no 'content' or 'value'.")
    if calls := _list(where, "tool_calls", turn.pop("tool_calls", None)):
        turn["tool_calls"] = [_tool_call(where, call) for call in calls]
    parts = content if isinstance(content, list) else [content]
    return turn | {"role": role, "content": "".join(_part(where, part) for part in parts)}


def _part(where: str, part: Any) -> str:
    if isinstance(part, dict):
        if not isinstance(part.get("text"), str):
            raise ConfigError(f"{where} has a content part of type {part.get('type')!r}. Only text can be trained on.")
        part = part["text"]
    return text_of(where, "content", part)


def _tool_call(where: str, call: Any) -> Message:
    """OpenAI's arguments are a string of JSON, which a template would quote once more."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise ConfigError(f"{where} has a tool call without a function's name.")
    outer = {key: item for key, item in call.items() if item is not None and "function" in call}
    return {"type": "function"} | outer | {"function": function | {"arguments": _parsed(function.get("arguments", {}))}}
