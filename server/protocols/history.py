"""A conversation that came in blocks, as the messages of a chat."""

from itertools import groupby

from ..call import Json


class History:
    """Neighbours of one role make one message, as many templates want turns to alternate."""

    def __init__(self) -> None:
        self._blocks: list[Json] = []

    def text(self, role: str, text: str) -> None:
        """Agents send instructions midway. Many templates drop those, so they are the user's."""
        if role in ("system", "developer"):
            role = "user" if self._blocks and self._blocks[-1]["role"] != "system" else "system"
        self._blocks.append({"role": role, "content": text})

    def reasoning(self, text: str) -> None:
        if text:
            self._blocks.append({"role": "assistant", "reasoning": text})

    def call(self, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._blocks.append({"role": "assistant", "call": call})

    def result(self, id: str, text: str) -> None:
        self._blocks.append({"role": "tool", "tool_call_id": id, "content": text})

    def messages(self) -> list[Json]:
        messages: list[Json] = []
        for role, group in groupby(self._blocks, lambda block: block["role"]):
            blocks = list(group)
            messages += blocks if role == "tool" else [_joined(role, blocks)]
        return messages


def _joined(role: str, blocks: list[Json]) -> Json:
    content, reasoning, calls = (
        [block[name] for block in blocks if block.get(name)]
        for name in ("content", "reasoning", "call")
    )
    more = {"reasoning": "\n\n".join(reasoning), "tool_calls": calls}
    return {"role": role, "content": "\n\n".join(content)} | {k: v for k, v in more.items() if v}


def function(name: str, description: str, parameters: Json, strict: bool) -> Json:
    """A tool, as a chat has it."""
    described = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": described | ({"strict": True} if strict else {})}
