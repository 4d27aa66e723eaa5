"""The tags of a syntax that a vocabulary has as tokens."""

from collections.abc import Sequence

from ..tokenizer import Tokenizer
from .syntaxes import TAG

#: Stands for a token that has no text. Like the other stand-ins, no decoded text can hold it.
NOTHING = "\ud800"


class Marks:
    """Only the token is such a tag. Its spelling in ordinary tokens is text like any other.

    So that a reply can be read as one string, each token has a character that stands in for it.
    """

    def __init__(self, tokenizer: Tokenizer, tags: Sequence[str]) -> None:
        ids = tokenizer.added_ids
        tags = [tag for tag in dict.fromkeys(tags) if tag in ids]
        self._codes = {tag: chr(ord(NOTHING) + number) for number, tag in enumerate(tags, 1)}
        #: By token id.
        self.spellings: dict[int, str] = {ids[tag]: tag for tag in tags}
        self.stand_ins = {ids[tag]: code for tag, code in self._codes.items()}
        self.ids = {code: id for id, code in self.stand_ins.items()}

    def coded(self, text: str) -> str:
        return TAG.sub(lambda found: self._codes.get(found[0], found[0]), text)
