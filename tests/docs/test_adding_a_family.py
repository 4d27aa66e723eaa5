"""Follows docs/adding-a-family.md."""

import sys

import pytest
import torch
from pages import ROOT, examples_of

import verikern as vk
from verikern.engine import models


def test_one_new_file_adds_a_family(tmp_path, monkeypatch, request):
    family, check = (example.text for example in examples_of(ROOT / "docs/adding-a-family.md"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with pytest.raises(vk.UnsupportedError, match="'seed_oss'"):
        exec(check, {})
    (tmp_path / "seed_oss.py").write_text(family)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop(f"{models.__name__}.seed_oss", None))
    exec(check, {})
