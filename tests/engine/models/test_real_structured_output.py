"""Sampled replies of a real model, judged by jsonschema."""

import json

import pytest
from jsonschema import Draft202012Validator

import verikern as vk

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
REPLIES = 10
TEXT, WHOLE, NUMBER, FLAG = ({"type": t} for t in ("string", "integer", "number", "boolean"))


def record(**fields):
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


SCHEMAS = {
    "a person": record(name=TEXT, age=WHOLE, married=FLAG),
    "a pet": {"type": "object", "properties": {"kind": TEXT, "legs": WHOLE}, "required": ["kind"]},
    "a review's sentiment": {"enum": ["positive", "negative", "neutral", None, 0]},
    "three colours": array(TEXT, 3, 3),
    "a dice roll": WHOLE | {"minimum": 1, "exclusiveMaximum": 7},
    "a price": record(euros=NUMBER | {"exclusiveMinimum": 0.5, "maximum": 99.99}),
    "an order of eggs": record(count=WHOLE | {"multipleOf": 6, "minimum": 6, "maximum": 120}),
    "a slogan": TEXT | {"minLength": 12, "maxLength": 30},
    "a product code": record(code=TEXT | {"pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "a meeting": record(day=TEXT | {"format": "date"}, host=TEXT | {"format": "email"}),
    "a server": record(ip=TEXT | {"format": "ipv4"}, id=TEXT | {"format": "uuid"}),
    "a city and its position": {"type": "array", "prefixItems": [TEXT, NUMBER, NUMBER]}
    | {"items": False, "minItems": 3},
    "a nickname, if any": record(nickname={"type": ["string", "null"]}, version={"const": 2}),
    "a shape": {
        "oneOf": [
            record(kind={"const": "circle"}, radius=NUMBER),
            record(kind={"const": "square"}, side=NUMBER),
        ]
    },
    "a result or an error": {"anyOf": [record(value=WHOLE), record(error=TEXT), {"type": "null"}]},
    "just the title and year of a book": {
        "allOf": [
            {"type": "object", "properties": {"title": TEXT}, "required": ["title"]},
            {"properties": {"year": WHOLE | {"minimum": 1450}}, "required": ["year"]},
        ]
    },
    "a small tree": ref("node")
    | {"$defs": {"node": record(id=WHOLE, children=array(ref("node"), 0, 2))}},
    "a trip": record(start=ref("place"), end=ref("place"))
    | {"$defs": {"place": record(city=TEXT, country=TEXT | {"maxLength": 2})}},
    "two pupils' marks": {"type": "object", "additionalProperties": WHOLE, "minProperties": 1},
    "a Japanese greeting": record(**{"挨拶": TEXT, 'say "it"': {"enum": ["😀", "é\n", "a\\b"]}}),
}


@pytest.mark.slow
def test_every_reply_that_is_not_cut_off_fits_its_schema():
    llm = vk.LLM(GRANITE, quantization="int8", max_model_len=512)
    chats = [[{"role": "user", "content": f"Make up {what}, as short JSON."}] for what in SCHEMAS]
    params = [
        vk.SamplingParams(
            n=REPLIES,
            seed=seed,
            max_tokens=128,
            structured_outputs=vk.StructuredOutputsParams(json=schema),
        )
        for seed, schema in enumerate(SCHEMAS.values())
    ]
    whole, cut = 0, 0
    for what, result in zip(SCHEMAS, llm.chat(chats, params, use_tqdm=False), strict=True):
        judge = Draft202012Validator(
            SCHEMAS[what], format_checker=Draft202012Validator.FORMAT_CHECKER
        )
        ended = [reply for reply in result.outputs if reply.finish_reason != "length"]
        for reply in ended:
            assert reply.finish_reason == "stop", what
            judge.validate(json.loads(reply.text))
        assert ended, what
        print(f"{what}: {len(ended)} whole, such as {ended[0].text!r}")
        whole, cut = whole + len(ended), cut + len(result.outputs) - len(ended)
    print(f"{whole} replies are valid, and {cut} were cut off")
    assert whole + cut == 200 and cut < whole / 4
