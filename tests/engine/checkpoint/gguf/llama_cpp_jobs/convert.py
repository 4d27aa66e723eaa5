"""convert.py JOBS: runs llama.cpp's converter for each job, in llama.cpp's environment.

Three things are changed. A folder with no tokenizer gives a file with no vocabulary. A tiny
tokenizer, which the converter cannot recognize, is called SmolLM's, whose rules it has. A config is
read as it is, as transformers would give a dense Nemotron-H the defaults for experts.
"""

import json
import sys
from pathlib import Path

import convert_hf_to_gguf
from conversion.base import ModelBase, TextModel

prepare_metadata, recognize = TextModel.prepare_metadata, TextModel.get_vocab_base_pre


def prepare_any_vocabulary(self, vocab_only):
    def set_no_vocabulary():
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

    if not (self.dir_model / "tokenizer_config.json").exists():
        self.set_vocab = set_no_vocabulary
    prepare_metadata(self, vocab_only)


TextModel.prepare_metadata = prepare_any_vocabulary
ModelBase.load_hparams = staticmethod(
    lambda folder, *_, **__: json.loads((folder / "config.json").read_text())
)
TextModel.get_vocab_base_pre = lambda self, tokenizer: (
    "smollm" if len(tokenizer) < 1000 else recognize(self, tokenizer)
)
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = [*arguments, "--model-name", Path(arguments[0]).name]
    convert_hf_to_gguf.main()
    for kind in ModelBase._model_classes[convert_hf_to_gguf.ModelType.TEXT].values():
        kind.no_mtp = False  # --no-mtp sets it for good
