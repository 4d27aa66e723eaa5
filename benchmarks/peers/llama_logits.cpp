// llama_logits MODEL THREADS WINDOW FIRST
//
// Reads windows of int32 tokens from standard input. For each, writes llama.cpp's fp32 logits at
// every position from FIRST on.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  const int window = std::atoi(argv[3]), first = std::atoi(argv[4]);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params params = llama_context_default_params();
  params.n_threads = params.n_threads_batch = std::atoi(argv[2]);
  params.n_ctx = params.n_batch = params.n_ubatch = window;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;  // the more exact of its two paths
  llama_context* context = llama_init_from_model(model, params);
  if (!context) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

  std::vector<llama_token> tokens(window);
  while (std::fread(tokens.data(), sizeof(llama_token) * window, 1, stdin) == 1) {
    llama_memory_clear(llama_get_memory(context), true);
    llama_batch_ext* batch = llama_batch_ext_init(context);
    for (llama_pos at = 0; at < window; ++at) {
      const int index = llama_batch_ext_add_token(batch, 0, tokens[at]);
      llama_batch_ext_set_pos(batch, index, &at);
      llama_batch_ext_set_output_logits(batch, index, at >= first);
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) return 1;
    for (int at = first; at < window; ++at)
      std::fwrite(llama_get_logits_ith(context, at), sizeof(float), vocabulary, stdout);
    llama_batch_ext_free(batch);
  }
}
