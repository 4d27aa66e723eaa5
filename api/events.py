"""What a stream's `events()` gives, and the calls that a reply ends with. See docs/python.md."""

from .engine.text.reply.events import (
    AnswerText,
    CallArguments,
    CallClosed,
    CallOpened,
    ReasoningText,
    ToolCall,
)

__all__ = ["AnswerText", "CallArguments", "CallClosed", "CallOpened", "ReasoningText", "ToolCall"]
