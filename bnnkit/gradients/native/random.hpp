// Random streams that depend only on their key, so that threads cannot change a run.

// SplitMix64 (Steele, Lea and Flood, 2014).
struct Stream {
  uint64_t state;

  Stream(uint64_t seed, uint64_t first, uint64_t second) : state(seed) {
    state = next() ^ first;
    state = next() ^ second;
    state = next();
  }

  uint64_t next() {
    uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  void permutation(int64_t* order, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      int64_t j = static_cast<unsigned __int128>(next()) * (i + 1) >> 64;
      order[i] = order[j];
      order[j] = i;
    }
  }
};

// Box-Muller on one xoshiro128++ (Blackman and Vigna, 2021) per lane.
struct Normals {
  Bits a, b, c, d;
  Vec spare;
  bool has_spare = false;

  explicit Normals(Stream stream) {
    for (Bits* word : {&a, &b, &c, &d})
      for (int i = 0; i < LANES; ++i) (*word)[i] = stream.next();
  }

  INLINE Bits rotate(Bits x, int by) { return x << by | x >> (32 - by); }

  Bits bits() {
    Bits result = rotate(a + d, 7) + a, shifted = b << 9;
    c ^= a, d ^= b, b ^= c, a ^= d, c ^= shifted;
    d = rotate(d, 11);
    return result;
  }

  Vec next() {
    has_spare = !has_spare;
    if (!has_spare) return spare;
    Bits first = bits(), second = bits();
    Vec uniform = (__builtin_convertvector(Ints(first >> 1), Vec) + 0.5f) * 0x1p-31f;
    Vec radius = sqrt(-2 * log(uniform));
    // t is half the angle, within ±π/2, where short series are exact to rounding.
    Vec t = __builtin_convertvector(Ints(second), Vec) * (1.57079633f * 0x1p-31f), t2 = t * t;
    Vec sine = splat(1), cosine = splat(1);
    UNROLL for (int k = 12; k > 0; k -= 2) {
      sine = 1 - sine * (t2 * (1.f / (k * (k + 1))));
      cosine = 1 - cosine * (t2 * (1.f / (k * (k - 1))));
    }
    sine *= t;
    spare = radius * (2 * sine * cosine);
    return radius * (1 - 2 * sine * sine);
  }
};
