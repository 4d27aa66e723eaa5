from ..tools import Tool


def typing_of(tool: Tool, key: str) -> bool:
    """Whether the value of a key is a string."""
    return bool(
        tool.parameters.get("properties", {}).get(key, {}).get("type", "string") == "string"
    )
