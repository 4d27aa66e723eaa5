"""Real clients on their defaults, and a server whose model says what a test tells it to."""

import anthropic
import openai
import pytest
from scripted_models import FAMILIES, save_scripted, script
from served import serve


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return save_scripted("Hermes", tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def http(scripted):
    with serve(scripted) as client:
        yield client


@pytest.fixture
def say(http):
    """say(answer, reasoning, calls) sets the model's reply, and returns the prompts that get it."""

    def say(answer="", reasoning=None, calls=()):
        prompts, text = {}, FAMILIES["Hermes"].reply(answer, reasoning, calls)
        script(http.engine, lambda prompt: prompts.setdefault(prompt, text))
        return prompts.keys()

    return say


@pytest.fixture
def gpt(http):
    with openai.OpenAI(base_url=f"{http.server.url}/v1", api_key="unused") as client:
        yield client


@pytest.fixture
def claude(http):
    with anthropic.Anthropic(base_url=http.server.url, api_key="unused") as client:
        yield client
