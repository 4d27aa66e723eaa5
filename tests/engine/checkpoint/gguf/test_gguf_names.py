"""Which file a model's name means: a path, splits, a folder, or a repository on the Hub."""

import re
import shutil

import huggingface_hub as hub
import pytest
from gguf_editing import contents, write
from gguf_models import FILES, TOKENS
from huggingface_hub import errors
from tiny_models import generate

import verikern as vk

MODEL = FILES / "llama.gguf"
SPLITS = [f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def answer(model, **options):
    return generate(vk.LLM(model, dtype="bfloat16", **options), [TOKENS], logprobs=2)[0].outputs


@pytest.fixture(scope="module")
def expected():
    return answer(MODEL)


@pytest.fixture
def splits(tmp_path):
    (folder := tmp_path / "splits").mkdir()
    write(folder / "m.gguf", *contents("llama"), split_max_tensors=7, small_first_shard=True)
    assert sorted(path.name for path in folder.iterdir()) == SPLITS
    return folder


def refused(kind, message, model, **options):
    with pytest.raises(kind, match=re.escape(message)):
        vk.LLM(model, **options)


def test_any_split_or_their_folder_means_them_all(splits, expected):
    assert answer(splits / SPLITS[0]) == answer(splits / SPLITS[2]) == answer(splits) == expected


def test_splits_that_are_missing_renamed_or_mixed(splits, tmp_path):
    first, second, third = (splits / name for name in SPLITS)
    refused(ValueError, "splits must keep their names", shutil.copy(first, tmp_path / "m.gguf"))
    write(tmp_path / "m.gguf", *contents("qwen2"), split_max_tensors=8, small_first_shard=True)
    shutil.copy(tmp_path / SPLITS[2], third)
    refused(ValueError, "of different models", first)
    second.unlink()
    refused(FileNotFoundError, f"{second} is missing", first)


def test_paths(tmp_path, expected):
    assert answer(shutil.copy(MODEL, tmp_path / "sha256-0a1b")) == expected
    for name in ("a-Q8_0.gguf", "a-Q5_K_M.gguf"):
        shutil.copy(MODEL, tmp_path / name)
    assert answer(f"{tmp_path}:q5_k_m") == expected
    refused(FileNotFoundError, "there is no file", tmp_path / "b.gguf")
    refused(ValueError, "has no revision 'v2'", MODEL, revision="v2")


class TestHub:
    @pytest.fixture
    def serve(self, tmp_path, monkeypatch):
        """A repository with these files. It gives the list of those that are then downloaded."""
        snapshot, fetched = tmp_path / "0123abcd", []

        def start(files, online=True):
            files = files if isinstance(files, dict) else dict.fromkeys(files, MODEL)

            def download(repository, name, revision=None):
                assert repository == "some/model" and revision in (None, "v2", snapshot.name)
                if not (path := snapshot / name).exists():
                    if not online:
                        raise errors.LocalEntryNotFoundError("offline")
                    if name not in files:
                        raise errors.EntryNotFoundError(name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(files[name], path)
                    fetched.append((name, revision))
                return str(path)

            def listing(repository, revision=None):
                if not online:
                    raise OSError("no route")
                return list(files)

            def cached(repository, revision, local_files_only, ignore_patterns):
                assert local_files_only
                if not snapshot.exists():
                    raise errors.LocalEntryNotFoundError("offline")
                return str(snapshot)

            monkeypatch.setattr(hub, "hf_hub_download", download)
            monkeypatch.setattr(hub, "list_repo_files", listing)
            monkeypatch.setattr(hub, "snapshot_download", cached)
            return fetched

        return start

    MANY = (
        *("README.md", "mmproj-m-F16.gguf", "mtp-m-Q8_0.gguf", "m.imatrix.gguf", "m-BF16.gguf"),
        *("m-f16.gguf", "m.Q4_K_M.gguf", "m-Q4_K.gguf", "m-UD-Q4_K_XL.gguf", "m-Q8_0.gguf"),
        *("m-UD-Q8_0.gguf", "m-IQ4_XS.gguf", "m-imatrix-IQ3_M.gguf", "m-Q6_K-imatrix.gguf"),
    )

    @pytest.mark.parametrize(
        ("tag", "name"),
        [
            (":Q4_K_M", "m.Q4_K_M.gguf"),
            ("", "m.Q4_K_M.gguf"),
            (":q4_k", "m-Q4_K.gguf"),
            (":F16", "m-f16.gguf"),
            (":Q8_0", "m-Q8_0.gguf"),
            (":UD-Q8_0", "m-UD-Q8_0.gguf"),
            (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
            (":IQ3_M", "m-imatrix-IQ3_M.gguf"),
            (":Q6_K", "m-Q6_K-imatrix.gguf"),
            (":m-BF16.gguf", "m-BF16.gguf"),
        ],
    )
    def test_only_the_named_file_is_downloaded(self, serve, expected, tag, name):
        fetched = serve(self.MANY)
        assert answer(f"some/model{tag}") == expected
        assert fetched == [(name, None)]

    def test_splits_come_from_one_commit(self, serve, splits, expected):
        files = {f"Q6_K/{name}": splits / name for name in SPLITS}
        fetched = serve(files | {"m-Q8_0.gguf": MODEL})
        assert answer("some/model:Q6_K", revision="v2") == expected
        assert fetched == list(zip(files, ("v2", "0123abcd", "0123abcd"), strict=True))

    def test_a_config_beside_the_files_is_not_read(self, serve, expected, tmp_path):
        (config := tmp_path / "config.json").write_text('{"model_type": "llama"}')
        serve({"config.json": config, "m-IQ4_XS.gguf": MODEL})
        assert answer("some/model") == expected

    def test_a_message_says_what_to_write(self, serve):
        fetched = serve(["a-Q5_0.gguf", "b-Q5_0.gguf", "a-IQ4_XS.gguf"])
        choices = "write some/model:TYPE with one of IQ4_XS, a-Q5_0.gguf, b-Q5_0.gguf"
        refused(ValueError, f"several GGUF files; {choices}", "some/model")
        refused(FileNotFoundError, f"has no Q2_K file; {choices}", "some/model:Q2_K")
        refused(ValueError, "several Q5_0 GGUF files", "some/model:Q5_0")
        serve(["model.safetensors"])
        refused(FileNotFoundError, "some/model has no GGUF file", "some/model:Q5_0")
        assert not fetched

    def test_a_name_that_leaves_the_folder(self, serve):
        fetched = serve(["../m-Q8_0.gguf"])
        refused(FileNotFoundError, "has no GGUF file", "some/model:Q8_0")
        assert not fetched

    def test_offline(self, serve, expected):
        serve([], online=False)
        refused(FileNotFoundError, "could not be listed on the Hub: no route", "some/model:F16")
        serve(self.MANY)
        answer("some/model:F16")
        serve([], online=False)
        assert answer("some/model:F16") == expected
        refused(FileNotFoundError, "Q8_0 is not cached, and the Hub could not", "some/model:Q8_0")
