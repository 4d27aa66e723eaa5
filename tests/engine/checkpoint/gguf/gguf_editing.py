"""Changed copies of GGUF files, read and written by the `gguf` package."""

import functools
import itertools

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, GGUFWriter, quants
from gguf import GGMLQuantizationType as Type
from gguf_models import FILES

_WIDER = 32
_WIDTHS = "_length", "dimension_count", "state_size", "inner_size", "vocab_size"
_COUNTS = 1, 3, 6, 12  # of experts and of value heads


def contents(name):
    """A path, or one of `files/`: its metadata, and its tensors in fp32."""
    reader = GGUFReader(FILES / f"{name}.gguf" if isinstance(name, str) else name)
    fields = (field for field in reader.fields.values() if not field.name.startswith("GGUF."))
    tensors = {one.name: quants.dequantize(one.data, one.tensor_type) for one in reader.tensors}
    return {field.name: field.contents() for field in fields}, tensors


def write(path, metadata, tensors, **options):
    """A quantized tensor is its bytes and its type. A key or a tensor that is None is left out."""
    writer = GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            kind = GGUFValueType.get_type(value)
            is_count = kind == GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, GGUFValueType.UINT32 if is_count else kind)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(name, folder, metadata=(), tensors=(), **options):
    own = contents(name)
    path = folder / f"{name}.gguf"
    return write(path, own[0] | dict(metadata), own[1] | dict(tensors), **options)


def quantized(name, folder, types):
    """The model widened, with random blocks of each type in turn; and the same values in fp32."""
    metadata, shapes = contents(name)
    metadata |= {key: value * _WIDER for key, value in metadata.items() if key.endswith(_WIDTHS)}
    rng, types, blocks, plain = np.random.default_rng(0), itertools.cycle(types), {}, {}
    for key, tensor in shapes.items():
        shape = [size if size in _COUNTS else size * _WIDER for size in tensor.shape]
        if "conv1d" in key:
            shape[-1] = tensor.shape[-1]
        if len(shape) == 1 or "conv1d" in key:
            blocks[key] = plain[key] = rng.choice(tensor.ravel(), shape)
        else:
            kind = next(types)
            count = shape[-1] // GGML_QUANT_SIZES[kind][0]
            raw = rng.choice(_some_blocks(kind), (*shape[:-1], count)).reshape(*shape[:-1], -1)
            blocks[key], plain[key] = (raw, kind), quants.dequantize(raw, kind)
    both = ("quantized", blocks), ("plain", plain)
    return [write(folder / f"{what}.gguf", metadata, tensors) for what, tensors in both]


@functools.cache
def _some_blocks(kind):
    """Random bytes whose weights happen to be of a usual size, with either sign."""
    weights, nbytes = GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(kind).integers(256, size=(2**21 // weights, nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        values = quants.dequantize(raw, kind)
        largest, mean = abs(values).max(1), abs(values.mean(1))
    return raw[(largest > 0.02) & (largest < 0.2) & (mean < largest / 4)]


NATIVE = [
    *(Type.Q4_K, Type.Q6_K, Type.Q8_0, Type.Q4_0, Type.Q5_K, Type.IQ4_XS),
    *(Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.IQ4_NL, Type.MXFP4),
]
