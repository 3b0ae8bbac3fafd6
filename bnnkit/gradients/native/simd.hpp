// Vectors of floats as wide as the processor's, and the few functions of them that a step needs.
#include <cstdint>
#include <cstring>
#include <utility>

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

INLINE Vec load(const float* from, int64_t count = LANES) {
  Vec v{};
  if (count >= LANES) std::memcpy(&v, from, sizeof v);
  else std::memcpy(&v, from, count * sizeof(float));
  return v;
}

INLINE void store(float* to, Vec v, int64_t count = LANES) {
  if (count >= LANES) std::memcpy(to, &v, sizeof v);
  else std::memcpy(to, &v, count * sizeof(float));
}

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

INLINE Vec sqrt(Vec x) {
  Vec root;
  for (int i = 0; i < LANES; ++i) root[i] = __builtin_sqrtf(x[i]);
  return root;
}
