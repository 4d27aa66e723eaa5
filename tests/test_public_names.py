"""The public names and arguments, where Python needs them stated twice."""

import ast
import inspect
from importlib import import_module

import verikern as vk
from verikern.engine.planning.options import Options


def test_type_checkers_see_each_public_name_as_it_is():
    tree = ast.parse(inspect.getsource(vk))
    imports = next(node for node in tree.body if isinstance(node, ast.If)).body
    declared = {
        alias.asname: getattr(import_module(f".{line.module or ''}", "verikern"), alias.name)
        for line in imports
        for alias in line.names
    }
    assert declared == {name: getattr(vk, name) for name in vk.__all__}


def test_llm_takes_each_option_with_its_default():
    skip = "model", "others"

    def described(kind):
        parameters = inspect.signature(kind).parameters.values()
        return {p.name: (p.annotation, p.default) for p in parameters if p.name not in skip}

    assert described(vk.LLM) == described(Options)
