"""Tiny models that say what a test tells them to, with a template in each syntax of tool calls.

    llm = vk.LLM(save_scripted("Hermes", folder))
    script(llm._engine, FAMILIES["Hermes"].reply(reasoning="Hm.", calls=[("weather", {...})]))

A script only raises its tokens' logits, so a constraint still overrules it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from tiny_models import build
from tiny_tokenizers import END, START, byte_level, save

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}

_TOOLS = "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
_ASK = "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_OPENED = "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_RAW = "{{ v if v is string else v | tojson }}"
_BAR = "\uff5c"


def _template(call="", before="", between="", after="", *, opening="", tools=_TOOLS, check=""):
    """`call` writes the function `f` of the call `c`."""
    calls = (
        f"{{% if m.tool_calls %}}{check}{before}{{% for c in m.tool_calls %}}"
        f"{{% set f = c.function %}}{call}{{{{ '' if loop.last else {between!r} }}}}"
        f"{{% endfor %}}{after}{{% endif %}}"
    )
    return (
        tools + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
        f"{calls if call else ''}<|im_end|>\n{{% endfor %}}" + _ASK.replace("OPENING", opening)
    )


def _pairs(pair):
    return f"{{% for k, v in f.arguments.items() %}}{pair}{{% endfor %}}"


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _raw(value):
    return value if isinstance(value, str) else _json(value)


def _call(name, arguments, key="arguments"):
    return _json({"name": name, key: arguments})


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_gemma(v)}" for k, v in sorted(value.items())) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _python(name, arguments):
    values = {k: _json(v) if isinstance(v, str | list | dict) else v for k, v in arguments.items()}
    return f"{name}({', '.join(f'{k}={v}' for k, v in values.items())})"


def _deepseek(*words):
    return f"<{_BAR}{'▁'.join(('tool', *words))}{_BAR}>"


@dataclass(frozen=True)
class Family:
    template: str
    #: The model's side, written apart from the template: one call, and what goes around calls.
    call: Callable[[str, dict], str]
    before: str = ""
    between: str | None = ""
    after: str = ""
    specials: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    #: Around its reasoning, and before its answer.
    thinking: tuple[str, str] | None = None
    answering: str = ""

    def reply(self, answer="", reasoning=None, calls=()):
        text = "" if reasoning is None else reasoning.join(self.thinking)
        text += self.answering + answer if answer else ""
        written = (self.between or "").join(self.call(*call) for call in calls)
        return text + (self.before + written + self.after if calls else "")


_THINK, _TAGS = ("<think>", "</think>"), ("<tool_call>", "</tool_call>")
_HERMES = {
    "template": _template(f"<tool_call>\n{_JSON}\n</tool_call>", between="\n", opening=_SWITCH),
    "call": lambda name, arguments: f"<tool_call>\n{_call(name, arguments)}\n</tool_call>",
    "between": "\n",
    "thinking": ("<think>\n", "\n</think>\n\n"),
}
_CALLS, _CALLS_END = _deepseek("calls", "begin"), _deepseek("calls", "end")
_CALL, _CALL_END, _SEP = _deepseek("call", "begin"), _deepseek("call", "end"), _deepseek("sep")
_DEEPSEEK = {
    "before": _CALLS,
    "after": _CALLS_END,
    "added": (*_THINK, _CALLS, _CALLS_END, _CALL, _CALL_END, _SEP),
    "thinking": _THINK,
}
_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
FAMILIES = {
    "Hermes": Family(**_HERMES, added=(*_THINK, *_TAGS)),
    "Hermes, without tokens": Family(**_HERMES),
    "Qwen3.5": Family(
        _template(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _pairs(f"<parameter={{{{ k }}}}>\n{_RAW}\n</parameter>\n")
            + "</function>\n</tool_call>",
            between="\n",
            opening=_OPENED,
        ),
        lambda name, arguments: (
            f"<tool_call>\n<function={name}>\n"
            + "".join(f"<parameter={k}>\n{_raw(v)}\n</parameter>\n" for k, v in arguments.items())
            + "</function>\n</tool_call>"
        ),
        between="\n",
        added=(*_THINK, *_TAGS),
        thinking=("", "\n</think>\n\n"),
    ),
    "GLM": Family(
        _template(
            "<tool_call>{{ f.name }}"
            + _pairs(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_RAW}</arg_value>")
            + "</tool_call>",
            opening="<think>",
        ),
        lambda name, arguments: (
            f"<tool_call>{name}\n"
            + "".join(
                f"<arg_key>{k}</arg_key>\n<arg_value>{_raw(v)}</arg_value>\n"
                for k, v in arguments.items()
            )
            + "</tool_call>"
        ),
        between="\n",
        added=(*_THINK, *_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        thinking=("", "</think>"),
    ),
    "Granite 3": Family(
        "{% if tools and messages[0].role != 'system' %}<|tool_call|>, a JSON list{% endif %}"
        + _template(),
        _call,
        "<|tool_call|>[",
        ", ",
        "]",
        specials=("<|tool_call|>",),
    ),
    "Phi-4": Family(
        "{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}"
        + _template(tools=""),
        _call,
        "<|tool_call|>[",
        ", ",
        "]<|/tool_call|>",
        added=("<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"),
    ),
    "Nemotron 2": Family(
        _template(_JSON, "<TOOLCALL>[", ", ", "]</TOOLCALL>", opening=_OPENED),
        _call,
        "<TOOLCALL>[",
        ", ",
        "]</TOOLCALL>",
        thinking=("", "\n</think>\n\n"),
    ),
    "Mistral Nemo": Family(
        _template(_SHORT_ID + _JSON, "[TOOL_CALLS][", ", ", "]"),
        _call,
        "[TOOL_CALLS][",
        ", ",
        "]",
        specials=("[TOOL_CALLS]",),
    ),
    "Mistral": Family(
        _template(
            _SHORT_ID
            + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
        ),
        lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{_json(arguments)}",
        specials=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"),
        thinking=("[THINK]", "[/THINK]"),
    ),
    "Llama 3": Family(
        _template(
            _JSON.replace('"arguments"', '"parameters"'),
            check="{% if m.tool_calls[1:] %}{{ raise_exception('one call only') }}{% endif %}",
        ),
        lambda name, arguments: _call(name, arguments, "parameters"),
        between=None,
        specials=("<|python_tag|>",),
    ),
    "Gemma 4": Family(
        _template(
            "<|tool_call>call:{{ f.name }}{{ '{' }}"
            + _pairs('{{ k }}:<|"|>{{ v }}<|"|>{{ "" if loop.last else "," }}')
            + "}<tool_call|>"
        ),
        lambda name, arguments: f"<|tool_call>call:{name}{_gemma(arguments)}<tool_call|>",
        specials=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        thinking=("<|channel>thought\n", "<channel|>"),
    ),
    "LFM2": Family(
        _template(tools=_TOOLS.replace("Tools: ", "List of tools: ")),
        _python,
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
        specials=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "DeepSeek V3.1": Family(
        _template(
            f"{_CALL}{{{{ f.name }}}}{_SEP}{{{{ '' + f.arguments }}}}{_CALL_END}",
            _CALLS,
            after=_CALLS_END,
            tools="",
        ),
        lambda name, arguments: f"{_CALL}{name}{_SEP}{_json(arguments)}{_CALL_END}",
        **_DEEPSEEK,
    ),
    "DeepSeek V3": Family(
        _template(
            f"{_CALL}function{_SEP}{{{{ f.name }}}}\n```json\n{{{{ f.arguments | tojson }}}}\n```"
            + _CALL_END,
            _CALLS,
            "\n",
            _CALLS_END,
            tools="",
        ),
        lambda name, args: f"{_CALL}function{_SEP}{name}\n```json\n{_json(args)}\n```{_CALL_END}",
        between="\n",
        **_DEEPSEEK,
    ),
    "gpt-oss": Family(
        "<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}. "
        "{{ (tools or []) | tojson }}<|end|>{% for m in messages %}<|start|>{{ m.role }}"
        "{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}"
        "{{ m.content or m.thinking }}"
        "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        lambda name, arguments: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
            + _json(arguments)
        ),
        between=None,
        specials=(
            "<|start|>",
            "<|end|>",
            "<|channel|>",
            "<|message|>",
            "<|constrain|>",
            "<|call|>",
        ),
        thinking=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answering="<|channel|>final<|message|>",
    ),
}
_VOCAB = 320


def save_tokenizer(family, folder, kind=byte_level, **settings):
    inner, family = kind(), FAMILIES[family]
    inner.add_special_tokens([START, END, *family.specials])
    inner.add_tokens(list(family.added))
    return save(inner, folder, **{"chat_template": family.template, "eos_token": END} | settings)


def save_scripted(family, folder):
    """Its weights are random, and its context is 4,096 tokens."""
    settings = {"vocab_size": _VOCAB, "max_position_embeddings": 4096, "num_hidden_layers": 1}
    build("llama", **settings).bfloat16().save_pretrained(folder)
    return save_tokenizer(family, folder)


def script(engine, reply):
    """From now on it says `reply`, and ends. That may also be a function of the prompt's text."""
    tokenizer, runner = engine.prompts.tokenizer, engine.runner

    def wanted(seq):
        text = reply(seq.request.prompt.text) if callable(reply) else reply
        ids = tokenizer.encode(text + END, add_special_tokens=False)
        return ids[min(len(seq.tokens) - seq.prompt_length, len(ids) - 1)]

    def sample(ready):
        def logits(rows):
            found = type(runner).logits(runner, rows)
            found[range(len(rows)), list(map(wanted, ready))] += 1000
            return found

        runner.logits = logits
        try:
            return type(engine)._sample(engine, ready)
        finally:
            del runner.logits

    engine._sample, engine._speculator = sample, None  # the script steers one token a step
