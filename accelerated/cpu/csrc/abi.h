// The C ABI of the CPU library: one argument struct for each entry point.
//
// abi.py reads this file to make its ctypes mirror, so keep to one field a line, of type int64_t,
// double or pointer. Strides count elements. Python checks shapes and dtypes when it binds a call;
// the kernels check the indices they read, since those change between replays.
#pragma once

#include <cstdint>

#define VK_EXPORT extern "C" __attribute__((visibility("default")))

namespace vk {

constexpr int64_t kBf16 = 0;
constexpr int64_t kFp16 = 1;
constexpr int64_t kFp32 = 2;

constexpr int64_t kOk = 0;
constexpr int64_t kBadIndex = 1;
constexpr int64_t kNoMemory = 2;

// Codes that weights are converted to, beside kE4M3, and the dtype of MXFP4's scales.
constexpr int64_t kInt8 = 9;
constexpr int64_t kInt4 = 10;
constexpr int64_t kMxfp4 = 11;
constexpr int64_t kE8M0 = 12;
// Integers that are summed in blocks of kChunk. The fields of WeightArgs say the rest.
constexpr int64_t kBlocks = 13;

// A packed matrix is a run of panels, each holding kPanelWidth output features over the whole
// depth (the input features, zero-padded to a multiple of kChunk). A few consecutive depths of one
// feature stay together, first in the low bits:
//   bf16, fp8  [depth / 2][kPanelWidth][2]
//   fp16       [depth][kPanelWidth]
//   integers   [bytes / 4][kPanelWidth][4], of the bytes that reference/formats/weight_codes.py
//              defines, but with 128 added to an int8
// In a quantized panel a header comes before each group of depths: kPanelWidth scales, and then as
// many zero points or minimums if there are any. A block's subscales and then its subminimums, a
// byte each with 128 added, come just before its codes. So a panel is read as one stream.
constexpr int64_t kPanelWidth = 32;
constexpr int64_t kChunk = 32;

// Matrices of one shape and format.
struct WeightArgs {
  const void* panels;
  const int32_t* order;  // [matrices][in_features]: the input of each depth; or null
  const uint8_t* table;  // the unsigned value of each of 16 codes, four times over; or null
  int64_t in_features;
  int64_t out_features;  // of all a matrix's panels
  int64_t panel_bytes;
  int64_t code;
  int64_t bits;
  int64_t highest;  // of the unsigned values
  int64_t zero;     // the unsigned value that stands for zero
  double unit;      // what a table's values are multiples of
  int64_t group;    // 0: the whole depth
  int64_t header_bytes;
  int64_t subheader_bytes;
  int64_t scale_dtype;
  int64_t zero_points;
  int64_t minimums;
};

// Writes the codes, the scales or the zero points of `rows` contiguous rows into zeroed panels. Row
// r becomes output feature first + (r / run) * run_stride + r % run, which lets gate and up rows
// share panels.
struct PackArgs {
  const void* source;
  const int64_t* offsets;  // in a panel, of its first feature's copy of each unit of a row
  void* panels;
  int64_t rows;
  int64_t row_bytes;
  int64_t unit;  // bytes that stay together
  int64_t flip;  // bits to invert in each unit
  int64_t panel_bytes;
  int64_t first;
  int64_t run;
  int64_t run_stride;
};

struct UnpackArgs {
  const WeightArgs* matrices;
  const int64_t* features;  // the output feature of each row
  float* out;               // in the order of the depths
  int64_t matrix;
  int64_t rows;
};

constexpr int64_t kMostCandidates = 16;

struct QuantizeArgs {
  const void* weight;
  const float* candidates;  // padded to kMostCandidates
  uint8_t* codes;
  void* scales;
  int64_t rows;
  int64_t in_features;
  int64_t weight_stride;
  int64_t candidate_count;
  int64_t code;
  int64_t dtype;
};

// reference/ops/repack.py describes the fields.
struct RepackArgs {
  const uint8_t* blocks;
  uint8_t* codes;
  int64_t count;
  int64_t block_bytes;
  int64_t block_codes;
  int64_t nibbles_first;
  int64_t nibbles_run;
  int64_t high_first;
  int64_t high_bits;
  int64_t high_run;
};

struct LinearArgs {
  const void* x;
  const WeightArgs* matrices;
  const float* bias;  // padded to whole panels, or null
  void* out;
  int64_t tokens;
  int64_t heads;  // each has a matrix, and a run of each row of x and of out
  int64_t out_features;
  int64_t x_stride;
  int64_t out_stride;
  int64_t dtype;
  int64_t out_dtype;
  double scale;
};

struct ExpertsArgs {
  const void* x;
  const int32_t* ids;
  const float* weights;
  const WeightArgs* gate;  // null if there is none, or if each of up's panels starts with 16 gates
  const WeightArgs* up;
  const WeightArgs* down;
  const float* gate_bias;  // in the panels' order, or null, as are the others
  const float* up_bias;
  const float* down_bias;
  void* out;
  int64_t tokens;
  int64_t top_k;
  int64_t experts;
  int64_t hidden;
  int64_t intermediate;
  int64_t x_stride;
  int64_t out_stride;
  int64_t dtype;
  int64_t gated;  // if not, the activation is relu(up)^2
  double limit;   // these four are ClampedSwiGLU's
  double alpha;
  double beta;
  double cubic;
};

struct RouteArgs {
  const float* logits;
  const float* bias;  // or null
  int32_t* ids;
  float* weights;
  int64_t tokens;
  int64_t experts;
  int64_t top_k;
  int64_t renormalize;
  int64_t groups;  // 0 is softmax top-k, which has no use for the bias or the fields below
  int64_t top_groups;
  int64_t sigmoid;
  double scale;
  double least_total;
};

struct RmsNormArgs {
  const void* x;
  const float* weight;
  float* residual;  // or null
  void* out;
  int64_t tokens;
  int64_t groups;
  int64_t width;
  int64_t x_stride;
  int64_t out_stride;
  int64_t dtype;
  double eps;
  double scale;
};

struct RopeArgs {
  void* x;
  const int32_t* positions;
  const float* table;   // [table_rows][head_dim]: cosines, then sines
  const float* affine;  // [2][heads][head_dim]: shifts, then gains; or null
  int64_t tokens;
  int64_t heads;
  int64_t head_dim;
  int64_t x_stride;
  int64_t table_rows;
  int64_t dtype;
};

struct GateArgs {
  void* x;
  const void* gate;
  int64_t tokens;
  int64_t width;
  int64_t x_stride;
  int64_t gate_stride;
  int64_t dtype;
  int64_t gelu;
};

struct AddArgs {
  const void* x;
  void* total;
  void* out;  // or null
  int64_t tokens;
  int64_t width;
  int64_t x_stride;
  int64_t total_stride;
  int64_t out_stride;
  int64_t dtype;
  int64_t total_dtype;
  double scale;
  double gain;
};

struct SoftcapArgs {
  float* x;
  int64_t rows;
  int64_t width;
  int64_t x_stride;
  double cap;
};

struct ReweightArgs {
  const int32_t* ids;
  float* weights;
  const float* gains;
  int64_t choices;
  int64_t experts;
};

struct ShortConvArgs {
  const void* x;
  const void* in_gate;   // or null
  const void* out_gate;  // or null
  const float* weight;   // [taps][channels]
  const float* bias;     // or null
  float* states;         // [slots][taps - 1][channels]
  const int32_t* loads;  // [seqs]: a slot, or -1
  const int64_t* saves;  // [tokens]: a slot, or -1
  const int32_t* query_lens;
  void* out;
  int64_t tokens;
  int64_t seqs;
  int64_t slots;
  int64_t channels;
  int64_t taps;
  int64_t x_stride;
  int64_t in_gate_stride;
  int64_t out_gate_stride;
  int64_t out_stride;
  int64_t state_stride;
  int64_t load_stride;
  int64_t dtype;
  int64_t silu;
};

struct DeltaRuleArgs {
  const void* query;
  const void* key;
  const void* value;
  const void* a;
  const void* b;
  const void* z;
  const float* a_log;
  const float* dt_bias;
  const float* weight;   // [value_dim]
  float* states;         // [slots][value_heads][key_dim][value_dim]
  const int32_t* loads;  // [seqs]: a slot, or -1
  const int64_t* saves;  // [tokens]: a slot, or -1
  const int32_t* query_lens;
  void* out;
  int64_t tokens;
  int64_t seqs;
  int64_t slots;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;
  int64_t query_stride;
  int64_t key_stride;
  int64_t value_stride;
  int64_t a_stride;
  int64_t b_stride;
  int64_t z_stride;
  int64_t out_stride;
  int64_t state_stride;
  int64_t load_stride;
  int64_t dtype;
  double eps;
};

struct SelectiveScanArgs {
  const void* x;
  const void* b;
  const void* c;
  const void* dt;
  const void* z;
  const float* a_log;
  const float* dt_bias;
  const float* d;
  const float* weight;   // [heads][head_dim]
  float* states;         // [slots][heads][state_dim][head_dim]
  const int32_t* loads;  // [seqs]: a slot, or -1
  const int64_t* saves;  // [tokens]: a slot, or -1
  const int32_t* query_lens;
  void* out;
  int64_t tokens;
  int64_t seqs;
  int64_t slots;
  int64_t heads;
  int64_t head_dim;
  int64_t groups;
  int64_t state_dim;
  int64_t x_stride;
  int64_t b_stride;
  int64_t c_stride;
  int64_t dt_stride;
  int64_t z_stride;
  int64_t out_stride;
  int64_t state_stride;
  int64_t load_stride;
  int64_t dtype;
  double eps;
  double min_step;
  double max_step;
};

// The codecs of reference/formats/kv_codecs.py, beside kBf16 and kFp16.
constexpr int64_t kE4M3 = 3;
constexpr int64_t kE5M2 = 4;
constexpr int64_t kUniform4 = 5;
constexpr int64_t kUniform3 = 6;
constexpr int64_t kRotated4 = 7;
constexpr int64_t kRotated3 = 8;
constexpr int64_t kUniform8 = 14;

// One layer's cache. reference/formats/kv_layout.py describes a page.
struct CacheArgs {
  uint8_t* pages;
  const float* rotation;   // [head_dim][head_dim], for rotated keys; otherwise null
  const float* centroids;  // [16]: the levels of rotated keys, repeated if there are fewer
  int64_t num_blocks;
  int64_t page_stride;
  int64_t block_size;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t key_codec;
  int64_t value_codec;
  int64_t dtype;
  double key_scale;
  double value_scale;
};

struct KvWriteArgs : CacheArgs {
  const void* key;
  const void* value;
  const int64_t* slots;
  int64_t tokens;
  int64_t key_stride;
  int64_t value_stride;
};

// Latent pages have one head, and only its keys. reference/formats/latent_layout.py describes them.
struct LatentWriteArgs : CacheArgs {
  const void* latent;
  const int64_t* slots;
  int64_t tokens;
  int64_t latent_stride;
};

struct AttentionArgs : CacheArgs {
  const void* query;       // [tokens][heads][value_dim]
  const void* rope_query;  // over latent pages, the rest of each head's query; otherwise null
  const int32_t* block_tables;
  const int32_t* seq_lens;
  const int32_t* query_lens;
  const float* sinks;  // or null
  void* out;
  int64_t seqs;
  int64_t tokens;
  int64_t heads;
  int64_t value_dim;  // in latent pages, a value is the first so many elements of its key
  int64_t table_width;
  int64_t query_stride;
  int64_t rope_query_stride;
  int64_t out_stride;
  int64_t window;  // 0: unlimited
  double scale;
};

// The tokens that share one bound on their noise.
constexpr int64_t kSampleBlock = 128;

// What the sampler does for one row.
struct SamplePlan {
  int64_t greedy;
  double scale;         // 1 / temperature
  double min_p_offset;  // from the best logit to the lowest that min-p keeps
  int64_t top_k;        // 0: off
  double top_p;
  int64_t only_edited;  // tokens with no edit are banned
  int64_t processed;    // report on the processed logits, not the raw ones
  int64_t top;          // how many of the best tokens to report; -1: no report at all
  int64_t key;          // of the noise
  int64_t given;        // a token to report on instead of drawing one, or -1
  int64_t first_edit;
  int64_t edit_count;
  int64_t first_top;
  int64_t first_mask_word;  // -1: the row has no mask
};

// A token's logprob is (logit - peak) * scale - ln(mass).
struct SampleReport {
  double logit;  // of the row's token
  double rank;
  double peak;
  double mass;
  double top_count;
};

struct SampleArgs {
  const void* logits;
  const SamplePlan* plans;
  const int32_t* edit_ids;  // ascending within a row
  const float* edit_terms;  // [edit_count][3]: bias, repetition, penalty
  const uint32_t* masks;    // bit t % 32 of a row's word t / 32 allows token t; in whole blocks
  int64_t* tokens;
  SampleReport* reports;  // null if no row asks
  int32_t* top_ids;       // each row's best tokens, in no particular order
  float* top_logits;
  int64_t rows;
  int64_t vocab_size;
  int64_t logits_stride;
  int64_t edit_count;
  int64_t mask_words;
  int64_t top_count;
  int64_t dtype;
};

// Reads `bytes` once, then does `rounds` rounds of independent multiply-adds on every thread.
struct CeilingArgs {
  const void* data;
  double* result;  // [2]: FLOPs done, and a checksum that keeps the work from being optimized out
  int64_t bytes;
  int64_t rounds;
  int64_t highest;  // of the unsigned integers that are multiplied; 0 for floats
};

// Where to record how long each thread's own tasks take, when they are run one after another.
struct RehearsalArgs {
  double* seconds;  // [most_jobs][threads]
  int64_t* jobs;    // counts them, recorded or not
  int64_t most_jobs;
  int64_t threads;
};

// Runs bound calls in order, and stops at the first that fails.
struct ReplayArgs {
  const int64_t* calls;  // [count][2]: the addresses of an entry point and of its arguments
  int64_t* reached;      // the index of the last call that was made
  int64_t count;
};

}  // namespace vk
