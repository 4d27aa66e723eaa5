"""The most that published models and full batches reach in each dimension.

Some lie a little past a power of two, where a narrow index or a fixed buffer ends.
"""

#: In a step. A video has this many, and a CUDA grid's second axis ends at 65,535.
TOKENS = 2**16 + 3
#: In a batch. vLLM runs 1,024 by default on an H100.
SEQUENCES = 2**10 + 3
#: Of a sequence. Enough positions lie past 2^17 to show in a mean over all of them.
CONTEXT = 2**17 + 2**13
#: Qwen2.5-1M's context; tried through a window.
LONGEST_CONTEXT = 2**20 + 2**10
#: The end of Llama 4 Scout's context.
POSITION = 10 * 2**20
WINDOW = 2**15

#: Gemma 3 has 262,208.
VOCABULARY = 2**18 + 128
#: Nemotron-4 340B's.
HIDDEN, INTERMEDIATE = 18432, 73728
#: Qwen3-Next has 512, and Switch-C 2,048.
EXPERTS, ROUTED_EXPERTS = 512, 2048
#: Experts of one token.
TOP_K = 32

#: Llama 3.1 405B and DeepSeek-V3 have 128 query heads. RoPE takes those and as many for keys.
HEADS = 128
#: DeepSeek's latent attention; Gemma 4 has 512.
HEAD_DIM = 576
#: Hybrid models make a KV page as large as a recurrent state.
BLOCK_SIZE = 2**11 + 16

#: A sampler's `top_k`, the logprobs that it reports, and the tokens of a long answer.
SAMPLED_TOP_K, LOGPROBS, GENERATED = 2**10 + 3, 2**8 + 3, 2**17 + 3

#: An offset of this many elements overflows int32, and as bytes of a 16-bit dtype uint32 too.
FAR_ELEMENTS = 2**31
FAR_BYTES = 2**32
