"""lm-eval's completions client scores a small local task as the model does offline."""

import json

import pytest
from served import COMPLETIONS, serve
from tiny_models import generate

import verikern as vk

pytestmark = pytest.mark.slow

CHOICES = ["yes", "no", "peut-être"]
ROWS = [{"question": f"Is {number} odd?", "answer": 1 - number % 2} for number in range(8)]


def test_a_multiple_choice_task(tiny, tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    lm_eval, datasets = pytest.importorskip("lm_eval"), pytest.importorskip("datasets")
    from lm_eval.tasks import TaskManager

    (data := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    task = {
        "task": "odd",
        "custom_dataset": lambda **_: {
            "test": datasets.Dataset.from_list(json.loads(data.read_text()))
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": CHOICES,
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    with serve(tiny("dense")) as http:
        client = {"model": "tiny/model", "base_url": http.server.url + COMPLETIONS, "batch_size": 4}
        report = lm_eval.simple_evaluate(
            "local-completions",
            client | {"tokenizer": str(tiny("dense")), "tokenizer_backend": "huggingface"},
            [task],
            task_manager=TaskManager(include_defaults=False),
            bootstrap_iters=0,
        )
    llm, right = vk.LLM(tiny("dense")), 0

    def score(question, choice):
        start, ids = (
            llm.get_tokenizer().encode(text, add_special_tokens=False)
            for text in (question, f"{question} {choice}")
        )
        (result,) = generate(llm, [ids], max_tokens=1, prompt_logprobs=0)
        return sum(result.prompt_logprobs[i][ids[i]].logprob for i in range(len(start), len(ids)))

    for row, sample in zip(ROWS, report["samples"]["odd"], strict=True):
        expected = [score(row["question"], choice) for choice in CHOICES]
        assert [value for value, _ in sample["filtered_resps"]] == expected
        right += expected.index(max(expected)) == row["answer"]
    assert report["results"]["odd"]["acc,none"] == right / len(ROWS)
