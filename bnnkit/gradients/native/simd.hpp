// Vectors of floats as wide as the processor's, and the few functions of them that a step needs.
#include <cstdint>
#include <cstring>
#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec choose(Ints mask, Vec yes, Vec no) { return Vec((mask & Ints(yes)) | (~mask & Ints(no))); }
INLINE int64_t whole_vectors(int64_t count) { return (count + LANES - 1) / LANES; }

// A part of a vector. Where the processor has masks, they are much quicker than a call to memcpy.
#if defined(__AVX512F__)
INLINE Vec load_part(const float* from, int count) { return _mm512_maskz_loadu_ps((1 << count) - 1, from); }
INLINE void store_part(float* to, Vec v, int count) { _mm512_mask_storeu_ps(to, (1 << count) - 1, v); }
#elif defined(__AVX2__)
INLINE __m256i lanes_below(int count) { return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count); }
INLINE Vec load_part(const float* from, int count) { return _mm256_maskload_ps(from, lanes_below(count)); }
INLINE void store_part(float* to, Vec v, int count) { _mm256_maskstore_ps(to, lanes_below(count), v); }
#else
INLINE Vec load_part(const float* from, int count) {
  Vec v{};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}
INLINE void store_part(float* to, Vec v, int count) { std::memcpy(to, &v, count * sizeof(float)); }
#endif

INLINE Vec load(const float* from, int64_t count = LANES) {
  if (count < LANES) return load_part(from, count);
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE void store(float* to, Vec v, int64_t count = LANES) {
  if (count >= LANES) std::memcpy(to, &v, sizeof v);
  else store_part(to, v, count);
}

INLINE void add(float* to, Vec v, int64_t count = LANES) { store(to, load(to, count) + v, count); }

INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLL for (int i = 0; i < LANES; ++i) numbers[i] = i;
  return numbers;
}

INLINE float sum(Vec v) {
  float total = 0;
  UNROLL for (int i = 0; i < LANES; ++i) total += v[i];
  return total;
}

// The lanes of a and b in turn, starting from lane FROM of each.
template <int FROM, int... I>
INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (FROM + I / 2 + I % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Ints{(FROM + I / 2 + I % 2 * LANES)...});
#endif
}
INLINE Vec zip_low(Vec a, Vec b) { return zip<0>(a, b, std::make_integer_sequence<int, LANES>{}); }
INLINE Vec zip_high(Vec a, Vec b) {
  return zip<LANES / 2>(a, b, std::make_integer_sequence<int, LANES>{});
}

INLINE void transpose(Vec (&rows)[LANES]) {
  UNROLL for (int round = LANES; round > 1; round /= 2) {
    Vec zipped[LANES];
    UNROLL for (int i = 0; i < LANES / 2; ++i) {
      zipped[2 * i] = zip_low(rows[i], rows[i + LANES / 2]);
      zipped[2 * i + 1] = zip_high(rows[i], rows[i + LANES / 2]);
    }
    UNROLL for (int i = 0; i < LANES; ++i) rows[i] = zipped[i];
  }
}

// Lane i of the result is the sum of rows[i], which is overwritten.
template <int HALF = LANES / 2>
INLINE Vec sum_each(Vec (&rows)[LANES]) {
  UNROLL for (int i = 0; i < HALF; ++i)
    rows[i] = zip_low(rows[i], rows[i + HALF]) + zip_high(rows[i], rows[i + HALF]);
  if constexpr (HALF > 1) return sum_each<HALF / 2>(rows);
  else return rows[0];
}

constexpr float LOG_2 = 0.69314718f;

// The argument is held within ±50, which keeps slow subnormal numbers out. NaN stays NaN.
INLINE Vec exp(Vec x) {
  x = choose(x < -50.f, splat(-50.f), choose(x > 50.f, splat(50.f), x));
  Ints power = __builtin_convertvector(x * (1 / LOG_2) + 127.5f, Ints);  // biased, and rounded
  Vec r = x - __builtin_convertvector(power - 127, Vec) * LOG_2;
  Vec tail = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)));
  return (1 + r * (1 + r * (0.5f + r * tail))) * Vec(Bits(power) << 23);
}

// For positive, normal x: log(2^k m) = k log 2 + 2 atanh((m - 1) / (m + 1)), with m near 1.
INLINE Vec log(Vec x) {
  Ints power = (Ints(x) - Ints(splat(0.70710678f))) >> 23;
  Vec m = Vec(Bits(x) - (Bits(power) << 23));
  Vec s = (m - 1) / (m + 1), s2 = s * s;
  Vec series = 2 + s2 * (2 / 3.f + s2 * (2 / 5.f + s2 * (2 / 7.f + s2 * (2 / 9.f))));
  return __builtin_convertvector(power, Vec) * LOG_2 + s * series;
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

// Near zero the exponential form loses its relative precision, so the series takes over.
INLINE Vec tanh(Vec x) {
  Vec x2 = x * x;
  return choose(x2 < 0.01f, x * (1 + x2 * (-1 / 3.f + x2 * (2 / 15.f))), 2 * sigmoid(2 * x) - 1);
}

// log(1 + exp(x)). Its series keeps the relative precision where it is small.
INLINE Vec softplus(Vec x) {
  const Vec e = exp(choose(x > 0, -x, x));
  const Vec series = e * (1 - e * (0.5f - e * (1 / 3.f - e * 0.25f)));
  return choose(x > 0, x, Vec{}) + choose(e < 0.03f, series, log(1 + e));
}

// The upper tail of the normal law at |x|, over exp(-x² / 2) (Abramowitz and Stegun, 7.1.26).
INLINE Vec scaled_normal_tail(Vec x) {
  const Vec t = 1 / (1 + 0.23164190f * choose(x < 0, -x, x));
  return t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
}

// log(n!), by Stirling's series. Small n are raised by 4 first.
INLINE Vec log_factorial(Vec n) {
  const Ints is_small = n < 4;
  const Vec x = choose(is_small, n + 5, n + 1), raised = (n + 1) * (n + 2) * (n + 3) * (n + 4);
  const Vec series = (x - 0.5f) * log(x) - x + 0.91893853f + (1 / 12.f - 1 / (360 * x * x)) / x;
  return series - log(choose(is_small, raised, splat(1)));
}

INLINE Vec sqrt(Vec x) {
  Vec root;
  for (int i = 0; i < LANES; ++i) root[i] = __builtin_sqrtf(x[i]);
  return root;
}
