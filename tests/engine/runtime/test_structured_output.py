"""Constrained replies from tiny random models, which follow a constraint only when made to."""

import json
import re

import jsonschema
import pytest
from tiny_models import assert_idle, byte_fallback_tokenizer, copy, generate

import verikern as vk

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "naïve": {"type": "boolean"},
        "tags": {"type": "array", "items": {"enum": ["a b", 2, None]}, "maxItems": 3},
    },
    "required": ["name", "naïve", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def llm(request, tiny, tmp_path_factory):
    folder = tiny("dense")
    if request.param == "byte fallback":
        folder = copy(folder, tmp_path_factory.mktemp("fallback"))
        byte_fallback_tokenizer().save_pretrained(folder)
    return vk.LLM(folder)


def replies(llm, constraint, **params):
    params = {"temperature": 1, "seed": 0, "n": 6, "max_tokens": 400} | params
    structured = vk.StructuredOutputsParams(**constraint)
    [output] = generate(llm, ["b"], structured_outputs=structured, **params)
    assert_idle(llm)
    return output.outputs


def test_replies_fit_a_schema(llm):
    outputs = replies(llm, {"json": SCHEMA})
    for output in outputs:
        jsonschema.validate(json.loads(output.text), SCHEMA)
        assert output.finish_reason == "stop"
    assert len({output.text for output in outputs}) > 1


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{2,4}/[a-c] é"}, r"[0-9]{2,4}/[a-c] é"),
        ({"choice": [" a", 'say "</s>"', "x.y\n", "😀"]}, r' a|say "</s>"|x\.y\n|😀'),
        ({"grammar": 'start: "(" start ")" | N\nN: /[0-9]/'}, r"\(*[0-9]\)*"),
        ({"grammar": 'root ::= word " b"\nword ::= [a-c]{2}'}, "[a-c]{2} b"),
    ],
)
def test_replies_fit_each_kind_of_constraint(llm, constraint, pattern):
    for output in replies(llm, constraint):
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"
