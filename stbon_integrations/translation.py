"""Forms that both frameworks use, as the engine's."""

from collections.abc import Mapping
from typing import Any

from stbon_engine.base import Prompt


def as_prompt(messages: list[dict[str, Any]], options: Mapping[str, Any]) -> Prompt:
    """A framework wraps a string in a user turn, which `raw=True` must undo."""
    if options.get("raw") and [message["role"] for message in messages] == ["user"]:
        return messages[0]["content"]
    return messages


def tool_call_entry(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    """A call as transformers' chat templates read it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_choice_option(choice: Any) -> Any:
    """The engine's `tool_choice` for each of the forms that the frameworks use."""
    if isinstance(choice, Mapping):
        choice = choice.get("function", choice).get("name") or choice.get("type")
    if choice is None or choice is False:
        return "auto"
    return "required" if choice is True or choice == "any" else choice
