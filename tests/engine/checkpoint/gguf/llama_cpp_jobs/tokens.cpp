// tokens MODEL
//
// Reads texts from standard input, each ended by a zero byte. Writes a line of llama.cpp's token
// ids for each, and then a line of the ids at which it stops.
#include <iostream>
#include <string>
#include <vector>

#include "llama.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  llama_model_params params = llama_model_default_params();
  params.vocab_only = true;
  llama_model* model = llama_model_load_from_file(argv[1], params);
  if (!model) return 1;
  const llama_vocab* vocab = llama_model_get_vocab(model);
  for (std::string text; std::getline(std::cin, text, '\0'); std::cout << '\n') {
    std::vector<llama_token> ids(4 * text.size() + 8);
    ids.resize(llama_tokenize(vocab, text.data(), text.size(), ids.data(), ids.size(), true, true));
    for (const llama_token id : ids) std::cout << id << ' ';
  }
  for (llama_token id = 0; id < llama_vocab_n_tokens(vocab); ++id)
    if (llama_vocab_is_eog(vocab, id)) std::cout << id << ' ';
  std::cout << '\n';
}
