"""Whatever a model would rather write, its calls fit their tools. `jsonschema` is the oracle."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest
from replying import allowed, calls_of, encoder_of, ids_of, say, start, tool, tool_of
from scripted_models import CLOCK, FAMILIES, WEATHER

import verikern as vk
from verikern.engine.text.reply.schemas import Parameters

#: One for each way of writing arguments.
NOTATIONS = ["Hermes", "Qwen3.5", "GLM", "Gemma 4", "LFM2"]
THINKERS = [name for name, family in FAMILIES.items() if family.thinking]
TOOLS, PARIS = [WEATHER, CLOCK], ("weather", {"city": "Paris"})
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TREE = {
    "type": "object",
    "properties": {"n": INTEGER, "below": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    "required": ["n"],
    "additionalProperties": False,
}
VALUES = {
    "text": STRING,
    "level": {"enum": ["low", "lower", 3, None]},
    "fixed": {"const": 'a "b"'},
    "short": STRING | {"minLength": 2, "maxLength": 4},
    "code": STRING | {"pattern": "^[a-c]{2}-\\d$"},
    "holding": STRING | {"pattern": "ab|^c", "maxLength": 3},
    "small": INTEGER | {"minimum": 3, "maximum": 12},
    "maybe": {"anyOf": [STRING, {"type": "null"}]},
    "large or text": {"anyOf": [INTEGER | {"minimum": 500}, STRING]},
    "flag": {"type": ["boolean", "null"]},
    "pair": {"type": "array", "prefixItems": [STRING, INTEGER], "items": False, "minItems": 1},
    "some": {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 3},
    "counts": {"type": "object", "additionalProperties": INTEGER},
    "tree": {"$ref": "#/$defs/tree"},
    "both": {"allOf": [INTEGER | {"minimum": 1}, {"maximum": 5}]},
    "anything": {},
}
STRICT = [
    tool_of(
        {"type": "object", "properties": {key: one, "z": INTEGER}, "required": [key]}
        | {"$defs": {"tree": TREE}},
        f"f{number}",
        strict=True,
    )
    for number, (key, one) in enumerate(VALUES.items())
]


def wander(name, seed, **options):
    """A reply of random tokens, which leans to those that close things so that it ends."""
    rng, seq = random.Random(seed), start(name, max_tokens=400, **options)
    tokenizer = encoder_of(name).tokenizer
    closers = {*ids_of(name, '"'), *ids_of(name, "]"), *ids_of(name, "}"), *tokenizer.added}
    tags = [
        ids_of(name, tag) for tag in ("\n</parameter>", "</think>", "<tool_call>", "<TOOLCALL>")
    ]
    waiting = []
    while not seq.finish_reason:
        choices = allowed(seq)
        assert choices, (seed, tokenizer.for_transformers.decode(seq.tokens[seq.prompt_length :]))
        if not (waiting and waiting[0] in choices):
            plain = [one for one in choices if one not in tokenizer.added and one < 200]
            pool = rng.choice([choices, plain, list(closers.intersection(choices))]) or choices
            tag = rng.choice(tags)
            waiting = list(tag) if rng.random() < 0.3 and tag[0] in choices else [rng.choice(pool)]
        seq.accept(waiting.pop(0), None)
    return seq.output()


def assert_valid(output, tools):
    schemas = {one["function"]["name"]: one["function"].get("parameters", {}) for one in tools}
    for name, arguments in calls_of(output):
        jsonschema.Draft202012Validator(schemas[name]).validate(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTATIONS)
def test_random_tokens_make_valid_calls_to_varied_tools(name):
    for one in STRICT:
        outputs = [
            wander(name, seed, tools=[one], tool_choice="required", parallel_tool_calls=False)
            for seed in range(5)
        ]
        for output in outputs:
            assert_valid(output, [one])
            assert output.finish_reason == "length" or len(output.tool_calls) == 1
        assert any(output.tool_calls for output in outputs), one


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["auto", "required", "none"])
@pytest.mark.parametrize("name", FAMILIES)
def test_random_tokens_keep_to_the_choice(name, choice):
    outputs = [wander(name, seed, tools=TOOLS, tool_choice=choice) for seed in range(8)]
    for output in outputs:
        assert_valid(output, TOOLS)
    reasons = {output.finish_reason for output in outputs} - {"length"}
    assert reasons and reasons <= {"required": {"tool_calls"}, "none": {"stop"}}.get(
        choice, {"stop", "tool_calls"}
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_wrong_call_cannot_be_written(name):
    family = FAMILIES[name]

    def called(*calls, **options):
        text = family.reply(reasoning=family.thinking and "Hm", calls=calls)
        output = say(name, text, tools=TOOLS, **options)
        return output and calls_of(output)

    assert called(("weather", {"days": 2, "city": "a"})) == [("weather", {"city": "a", "days": 2})]
    for arguments in {}, {"days": 2}, {"city": "a", "days": "x"}, {"city": "a", "more": 1}:
        assert called(("weather", arguments)) is None, arguments
    assert called(("weathers", PARIS[1])) is None
    assert called(PARIS, tool_choice="none") is None
    assert called(PARIS, tool_choice=CLOCK) is None
    assert called(PARIS, tool_choice=WEATHER) == called(PARIS, tool_choice="required") == [PARIS]
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    assert called(PARIS, tool_choice=some) is None
    if family.between is not None:
        assert called(PARIS, PARIS) == [PARIS, PARIS]
        assert called(PARIS, PARIS, parallel_tool_calls=False) in (None, [PARIS])
    answer = family.reply("No.", family.thinking and "Hm")
    assert say(name, answer, tools=TOOLS, tool_choice="required") is None
    assert say(name, answer, tools=TOOLS, tool_choice="none").text == "No."


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "  12\n", "  12\n"),
        ("text", "", ""),
        ("level", "3", 3),
        ("level", "lower", "lower"),
        ("level", "null", None),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
        ("large or text", "12", "12"),
        ("large or text", "512", 512),
        ("flag", "True", True),
        ("anything", '{"a": [1]}', {"a": [1]}),
        ("anything", "[a]", "[a]"),
    ],
)
@pytest.mark.parametrize("name", ["Qwen3.5", "GLM"])
def test_the_schema_gives_a_bare_value_its_type(name, key, written, value):
    text = FAMILIES[name].reply(reasoning="", calls=[("f", {key: written})])
    assert calls_of(say(name, text, tools=[tool(**{key: VALUES[key]})])) == [("f", {key: value})]


@pytest.mark.parametrize("name", NOTATIONS)
def test_an_open_schema_takes_other_keys_and_a_long_one_all_of_its_own(name):
    many = {f"k{number}": INTEGER for number in range(70)}
    for given, arguments in [
        (tool_of({"type": "object"}), {"a": 1, "b": ["c"]}),
        (tool(required=["k69"], **many), {"k0": 1, "k68": 2, "k69": 3}),
        (tool_of({"$ref": "#/$defs/tree", "$defs": {"tree": TREE}}), {"n": 1, "below": [{"n": 2}]}),
    ]:
        text = FAMILIES[name].reply(
            reasoning=FAMILIES[name].thinking and "a", calls=[("f", arguments)]
        )
        assert calls_of(say(name, text, tools=[given])) == [("f", arguments)]


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    ("keyword", "schema", "value"),
    [
        ("uniqueItems", {"type": "array", "items": INTEGER, "uniqueItems": True}, [1]),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 3}}, {"a": 1}),
        ("format", STRING | {"format": "colour"}, "red"),
        ("not", STRING | {"not": {"const": "a"}}, "b"),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 0.5),
        ("min", INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, 10**18),
        ("max", {"type": "number", "maximum": 1.7976931348623157e308}, 0.5),
        ("look-around", STRING | {"pattern": "^(?!a)"}, "b"),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(name, keyword, schema, value):
    family = FAMILIES[name]
    text = family.reply(reasoning=family.thinking and "a", calls=[("f", {"a": value})])
    assert calls_of(say(name, text, tools=[tool(a=schema)])) == [("f", {"a": value})]
    with pytest.raises((vk.UnsupportedError, ValueError), match=f"(?s)tool 'f'.*{keyword}"):
        start(name, tools=[CLOCK, tool(strict=True, a=schema)])


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    "schema",
    [{"type": "text"}, 7, {"$ref": "#/nowhere"}, {"enum": 1}, False],
)
def test_a_schema_that_is_none_or_allows_nothing_is_refused_by_its_tools_name(name, schema):
    with pytest.raises((ValueError, vk.UnsupportedError), match="tool 'f'"):
        start(name, tools=[CLOCK, tool(a=schema)])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_constraint_starts_after_the_reasoning(name):
    schema = {"type": "object", "properties": {"name": {"enum": ["a"]}}, "required": ["name"]}
    schema["additionalProperties"] = False
    family, options = (
        FAMILIES[name],
        {"structured_outputs": vk.StructuredOutputsParams(json=schema)},
    )
    reasoning = family.thinking and "Not {JSON"
    begun = family.reply(reasoning=reasoning).rstrip()
    for tools in None, TOOLS:
        output = say(name, begun + family.answering + '{"name": "a"}', tools=tools, **options)
        assert (output.reasoning, output.text) == (reasoning, '{"name": "a"}')
        assert say(name, begun + family.answering + "No", tools=tools, **options) is None
        for output in (wander(name, seed, tools=tools, **options) for seed in range(4)):
            if output.finish_reason == "stop":
                assert json.loads(output.text) == {"name": "a"}
    call = "<|python_tag|>" * (name == "Llama 3") + family.reply(calls=[PARIS])
    assert calls_of(say(name, begun + call, tools=TOOLS, **options)) == [PARIS]


@pytest.mark.parametrize("name", THINKERS)
def test_a_constrained_answer_keeps_its_whitespace_and_cannot_be_left_out(name):
    family = FAMILIES[name]
    options = {"structured_outputs": vk.StructuredOutputsParams(regex=r"\n a \n")}
    begun = family.reply(reasoning="Hm").rstrip()
    assert say(name, begun + family.answering + "\n a \n", **options).text == "\n a \n"
    assert say(name, family.thinking[0] + "Hm", **options) is None
    assert say(name, family.answering + "\n a \n", reasoning_effort="none", **options).text


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_fault_beside_a_plain_string_is_refused_before_any_token(name):
    lost = {"anyOf": [STRING, {"type": "array", "items": {"$ref": "#/$defs/lost"}}]}
    for given in tool(a=lost), tool_of({"additionalProperties": lost}):
        with pytest.raises(ValueError, match=r"tool 'f'.*lost"):
            start(name, tools=[given])


@pytest.mark.parametrize("name", ["Qwen3.5", "GLM"])
def test_no_schema_is_compiled_during_a_step(name, monkeypatch):
    wide = {"type": "object", "properties": {f"k{number}": INTEGER for number in range(600)}}
    seq = start(name, tools=[tool(a={"anyOf": [{"const": "all"}, wide]})])
    monkeypatch.setattr(Parameters, "json", None)
    calls = [("f", {"a": {"k1": 1, "k599": 2}})]
    for token in ids_of(name, FAMILIES[name].reply(reasoning="", calls=calls)):
        seq.accept(token, None)
    assert calls_of(seq.output()) == calls


def test_a_tag_in_square_brackets_need_not_be_special(monkeypatch):
    name, family = "Mistral, with plain tags", FAMILIES["Mistral"]
    monkeypatch.setitem(FAMILIES, name, replace(family, specials=(), added=family.specials))
    assert calls_of(say(name, family.reply("a", "Hm", [PARIS]), tools=TOOLS)) == [PARIS]
    assert say(name, family.reply(calls=[("weather", {"city": "[ARGS]"})]), tools=TOOLS) is None
    assert say(name, family.reply("a", calls=[("unknown", {})]), tools=TOOLS) is None
