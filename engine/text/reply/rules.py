"""The grammar of a whole reply: free reasoning, then an answer or calls that fit the tools.

The parser relies on it, so each leaves the other no doubt about where a call begins.
"""

from collections.abc import Collection, Sequence

from ....reference.sampling.structured_outputs import StructuredOutputsParams
from ....registry import UnsupportedError
from ..grammar import expression, literal
from ..matcher import Grammar, Grammars
from .argument_rules import ArgumentRules
from .form import ReplyForm
from .lark import ANYTHING, SPACE, Exact, Lark, any_token, containing, either
from .syntaxes import CHANNEL, CONSTRAIN, END, MESSAGE, RECIPIENT, START, Syntax

_ANY_SPACE = r"/[\s\x1c-\x1f]*/"  # as Python has it
#: What walking something that is no schema can raise.
_MISREAD = TypeError, LookupError, AttributeError, RecursionError


def reply_grammar(
    grammars: Grammars,
    form: ReplyForm | None,
    constraint: StructuredOutputsParams | None,
    eos: Collection[int],
    scope: bytes,
) -> Grammar | None:
    """None if the model may write anything."""
    alone = grammars.of(constraint, scope) if constraint else None
    if not (form and (form.tools or constraint)):
        return alone
    answer = expression(constraint) if constraint and form.constrains(constraint) else None
    vocabulary = grammars.vocabulary()
    known = (id for id in form.tokenizer.added if id < vocabulary.vocab_size - 1)
    try:
        strict = [one.json(one.schema) for one in form.parameters.values() if one.tool.strict]
        if strict and form.syntax and (form.syntax.pairs or form.syntax.quote):
            grammars.compile(f"start: {' '.join(strict)}", "tools", scope)  # for its refusals
        rules = _Rules(form, answer, set(filter(vocabulary.is_special_token, known)) - set(eos))
        lark = rules.lark.finish(rules.channels() if form.channels else rules.tagged())
        grammar = grammars.compile(lark, "tools" if form.tools else "structured_outputs", scope)
        if others := form.bare_values.others:  # the rule for any string leaves these out
            grammars.compile(f"start: {' '.join(others)}", "tools", scope)
            form.bare_values.compile()
        return grammar
    except (ValueError, UnsupportedError, *_MISREAD) as error:
        # A schema is only checked by being compiled, and one tool's error says more.
        for one in form.parameters.values():
            grammars.compile(f"start: {one.json(one.schema)}", one.name, scope)
        if isinstance(error, ValueError | UnsupportedError):
            raise
        raise ValueError(f"tools: a schema is not valid ({error!r:.200})") from None


class _Rules:
    def __init__(self, form: ReplyForm, answer: str | None, specials: set[int]) -> None:
        self.lark, self._form = Lark(form.marks), form
        self._answer = answer and self.lark.rule(answer)
        self._tools = list(form.parameters)
        self._required = bool(form.tools and form.tools.required)
        self._openers = form.syntax.openers if form.syntax and not form.channels else ()
        #: No text matches these tokens, though a model may write them anywhere.
        self._others = specials - self._tokens(self._openers)

    def tagged(self) -> str:
        form, lark, body = self._form, self.lark, self._body()
        if not (thinking := form.thinking) or form.place == "answer":
            return body
        reasoning = self._through([thinking.close])
        if form.place == "reasoning":
            return f"{reasoning} {body}"
        if form.place == "reasoned" and (self._answer or self._required):
            return body
        return f"({self._at_the_start([thinking.open])} {reasoning})? {lark.rule(body)}"

    def channels(self) -> str:
        form, lark = self._form, self.lark
        self._others -= form.marks.spellings.keys()
        text, following = self._free(), lark.tag(END + START)
        analysis = f"{lark.tag(f'{CHANNEL}analysis{MESSAGE}')} {text} {following}"
        remark = f"{lark.tag(f'{CHANNEL}commentary{MESSAGE}')} {text} {following}"
        constrain, message = lark.tag(CONSTRAIN), lark.tag(MESSAGE)
        kind = f'((" " {constrain}? | {constrain}) ("json" | "JSON"))? {message}'
        final = f"{lark.tag(CHANNEL + 'final')} {kind} {self._answer or text}"
        last = [] if self._required else [final]
        for name in self._tools:
            to, channel = literal(f" {RECIPIENT}{name}"), lark.tag(CHANNEL)
            header = f'({channel} ("commentary" | "analysis") {to} | {to} {channel} "commentary")'
            last.append(f"{header} {kind} {self._arguments(name)}")
        rest = lark.rule(either(last))
        if form.place == "reasoning":
            return f"{text} {following} {rest}"
        if form.place == "answer":
            return f"{following} {rest}" if self._required else self._answer or text
        before = [analysis] * (form.place == "start")
        if self._answer or self._required:
            return f"{either(before)}? {rest}" if before else rest
        return f"{either([*before, remark])}* {rest}"

    def _body(self) -> str:
        form, openers = self._form, self._openers
        leading = form.leading_openers(bool(self._answer))
        if not (form.syntax and self._tools):
            return self._answer or self._free(openers, leading)
        calls = self.lark.rule(self._calls(form.syntax))
        if self._required or self._answer:
            called = f"{self._at_the_start([*openers, *leading])} {calls}"
            return either([self._answer, called]) if self._answer else called
        self._others -= self._tokens([form.thinking.open] if form.thinking else [])
        ways = [self._through(openers), *([self._at_the_start(leading)] if leading else [])]
        return either([self._free(), f"{either(ways)} {calls}"])

    def _calls(self, syntax: Syntax) -> str:
        lark, tools = self.lark, self._form.tools
        call = lark.rule(
            " | ".join(
                f"{lark.text(syntax.before_name, Exact(name), syntax.after_name)} "
                f"{self._arguments(name)}"
                for name in self._tools
            )
        )
        call = lark.rule(f"{call} {lark.text(syntax.after_arguments)}")
        if syntax.between is None or not (tools and tools.parallel):
            return f"{lark.text(syntax.start)} {call} {lark.text(syntax.end)}"
        # Were whitespace allowed only before another call, it would force the model into one.
        end = lark.text(" " * syntax.between[0].isspace() + syntax.end)
        return f"{lark.text(syntax.start)} {call} ({lark.text(syntax.between)} {call})* {end}"

    def _arguments(self, name: str) -> str:
        assert self._form.syntax
        return ArgumentRules(self.lark, self._form.syntax, self._form.parameters[name]).arguments()

    def _at_the_start(self, tags: Sequence[str]) -> str:
        """One of them, with nothing before it but the whitespace that the parser drops."""
        lark = self.lark
        space = "" if self._answer else f"{SPACE}?" if self._required else _ANY_SPACE
        return either(
            [
                lark.lazy(f"{space} {literal(tag)}")
                if lark.token(tag) is None
                else f"{space} {lark.tag(tag)}"
                for tag in tags
            ]
        )

    def _free(self, without: Sequence[str] = (), not_first: Sequence[str] = ()) -> str:
        """Any text. Tags that are tokens are kept out of it by `_others`."""
        lark, conditions = self.lark, [ANYTHING]
        if texts := [tag for tag in without if lark.token(tag) is None]:
            conditions.append(f"~{containing(texts)}")
        if not_first:
            conditions.append(f"~({_ANY_SPACE} {either(list(map(literal, not_first)))} {ANYTHING})")
        text = lark.lexeme(" & ".join(conditions))
        return lark.rule(f"{text} ({any_token(self._others)} {text})*" if self._others else text)

    def _through(self, tags: Sequence[str]) -> str:
        """Any text, up to and with the first of the tags."""
        lark, others = self.lark, self._others - self._tokens(tags)
        text = lark.lexeme(ANYTHING)
        ends = [
            lark.lazy(f"{ANYTHING} {literal(tag)}")
            if lark.token(tag) is None
            else f"{text} {lark.tag(tag)}"
            for tag in tags
        ]
        return lark.rule(
            f"({text} {any_token(others)})* {either(ends)}" if others else either(ends)
        )

    def _tokens(self, tags: Sequence[str]) -> set[int]:
        return {token for tag in tags if (token := self.lark.token(tag)) is not None}
