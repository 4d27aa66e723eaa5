"""llama.cpp's converter, for a checkpoint that has no tokenizer.

It runs in llama.cpp's environment. Its arguments are llama.cpp's folder, and then the converter's.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

sys.path.insert(0, sys.argv.pop(1))

import convert_hf_to_gguf as converter
import gguf
from safetensors import safe_open

_ROWS_AT_ONCE = 4096
# The converter would cut the first to a tokenizer's size, and take 14 GB for Gemma 4 E2B's second.
_TABLES = "model.embed_tokens.weight", "model.embed_tokens_per_layer.weight"
_class_of = converter.get_model_class


def class_without_a_tokenizer(*args: Any, **kwargs: Any) -> type:
    family: Any = _class_of(*args, **kwargs)

    class Converter(family):
        model_arch = family.model_arch
        no_mtp = True  # nor has it layers that predict a second token

        def set_vocab(self) -> None:
            self._set_vocab_none()
            self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

        def modify_tensors(self, data: Any, name: str, layer: int | None) -> Iterator[Any]:
            if name not in _TABLES:
                yield from super().modify_tensors(data, name, layer)
                return
            index = json.loads((self.dir_model / "model.safetensors.index.json").read_bytes())
            table = safe_open(self.dir_model / index["weight_map"][name], "pt").get_slice(name)

            def rows(first: int) -> Any:
                return table[first : first + _ROWS_AT_ONCE].float().numpy()

            chunks = [partial(rows, first) for first in range(0, data.shape[0], _ROWS_AT_ONCE)]
            yield self.map_tensor_name(name), gguf.LazyChunkedTensor(chunks, data.shape, "float32")

    return Converter


if __name__ == "__main__":
    converter.get_model_class = class_without_a_tokenizer
    converter.main()
