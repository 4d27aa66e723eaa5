// The AVX-512 intrinsics that the kernels use. A build for AVX2 gets them in software, so that a
// CPU without AVX-512 still checks the source of the 16-lane tiers.
#pragma once

#include <cstdint>

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#if !defined(__AVX512F__) && VK_LANES == 16
namespace model {

// The vector whose element i is make(i).
template <class Result, class Make>
inline Result each(Make make) {
  decltype(make(0)) elements[sizeof(Result) / sizeof(make(0))];
  for (unsigned i = 0; i < sizeof(Result) / sizeof(make(0)); ++i) elements[i] = make(i);
  Result result;
  __builtin_memcpy(&result, elements, sizeof(result));
  return result;
}

// Element i of a vector of T.
template <class T, class Vector>
inline T at(const Vector& vector, int i) {
  T element;
  __builtin_memcpy(&element, reinterpret_cast<const char*>(&vector) + i * sizeof(T), sizeof(T));
  return element;
}

template <class Result, class To, class From, class Vector>
[[gnu::noinline]] Result convert(Vector x) {
  return each<Result>([&](int i) { return static_cast<To>(at<From>(x, i)); });
}

template <class T, class Index, class Vector>
[[gnu::noinline]] Vector permute(__m512i index, Vector table) {
  return each<Vector>([&](int i) { return at<T>(table, at<Index>(index, i) % (64 / sizeof(T))); });
}

// AVX2's instruction on each half.
#define MODEL_BY_HALVES(name, Result, parameters, half) \
  [[gnu::noinline]] inline Result name parameters {     \
    return each<Result>([&](int i) { return half; });   \
  }
#define MODEL_BINARY(name)                               \
  MODEL_BY_HALVES(name, __m512i, (__m512i a, __m512i b), \
                  _mm256_##name(at<__m256i>(a, i), at<__m256i>(b, i)))

MODEL_BINARY(maddubs_epi16)
MODEL_BINARY(madd_epi16)
MODEL_BINARY(shuffle_epi8)
MODEL_BY_HALVES(fmadd_ps, __m512, (__m512 a, __m512 b, __m512 c),
                _mm256_fmadd_ps(at<__m256>(a, i), at<__m256>(b, i), at<__m256>(c, i)))
MODEL_BY_HALVES(cvtph_ps, __m512, (__m256i x), _mm256_cvtph_ps(at<__m128i>(x, i)))
MODEL_BY_HALVES(cvtps_ph, __m256i, (__m512 x),
                _mm256_cvtps_ph(at<__m256>(x, i), _MM_FROUND_TO_NEAREST_INT))

}  // namespace model

#undef _mm512_cvtps_ph
#undef _mm512_extracti64x4_epi64
#define _mm512_maddubs_epi16 model::maddubs_epi16
#define _mm512_madd_epi16 model::madd_epi16
#define _mm512_shuffle_epi8 model::shuffle_epi8
#define _mm512_fmadd_ps model::fmadd_ps
#define _mm512_cvtph_ps model::cvtph_ps
#define _mm512_cvtps_ph(x, nearest) model::cvtps_ph(x)
#define _mm512_cvtepu8_epi32 model::convert<__m512i, uint32_t, uint8_t>
#define _mm512_cvtepu16_epi32 model::convert<__m512i, uint32_t, uint16_t>
#define _mm512_cvtepi8_epi16 model::convert<__m512i, int16_t, int8_t>
#define _mm512_cvtepi32_epi16 model::convert<__m256i, uint16_t, uint32_t>
#define _mm512_cvtepi32_epi8 model::convert<__m128i, uint8_t, uint32_t>
#define _mm512_permutexvar_ps model::permute<float, uint32_t>
#define _mm512_permutexvar_epi16 model::permute<uint16_t, uint16_t>
#define _mm512_extracti64x4_epi64 model::at<__m256i>
#define _mm512_castsi512_si256(x) model::at<__m256i>(x, 0)
#define _mm512_set1_epi64(x) ((x) + __m512i{})
#endif
