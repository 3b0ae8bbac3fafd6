// 3×3 convolutions by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016), on images with the channels last.
// A 4×4 tile of outputs is A' [(G g G') ∘ (B' d B)] A, from 6×6 inputs d: 36 products in place of 144.
// Python transforms the filters g. The gradients run the same steps transposed.
#include <algorithm>
#include <memory>

#include "simd.hpp"
#include "products.hpp"

struct Shape {
  int64_t rows, height, width, inputs, outputs, padding;  // Both counts of channels are whole vectors.
};

namespace {

constexpr int POINTS = 36;

// The four transforms along one axis.
struct BTransposed {
  static constexpr int FROM = 6, TO = 6;
  INLINE void apply(const Vec (&d)[6], Vec (&out)[6]) {
    const Vec a = d[4] - 4 * d[2], b = d[3] - 4 * d[1], c = d[4] - d[2], e = d[3] - d[1];
    out[0] = c + 4 * (d[0] - d[2]), out[1] = a + b, out[2] = a - b;
    out[3] = c + 2 * e, out[4] = c - 2 * e, out[5] = d[5] - d[3] - 4 * e;
  }
};

struct B {
  static constexpr int FROM = 6, TO = 6;
  INLINE void apply(const Vec (&v)[6], Vec (&out)[6]) {
    const Vec a = v[1] + v[2], b = v[1] - v[2], c = v[3] + v[4], e = v[3] - v[4];
    out[0] = 4 * v[0], out[1] = 4 * (v[5] - b) - 2 * e, out[2] = -c - 5 * v[0] - 4 * a;
    out[3] = b + 2 * e - 5 * v[5], out[4] = v[0] + a + c, out[5] = v[5];
  }
};

struct ATransposed {
  static constexpr int FROM = 6, TO = 4;
  INLINE void apply(const Vec (&m)[6], Vec (&out)[4]) {
    const Vec a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], e = m[3] - m[4];
    out[0] = m[0] + a + c, out[1] = b + 2 * e, out[2] = a + 4 * c, out[3] = b + 8 * e + m[5];
  }
};

struct A {
  static constexpr int FROM = 4, TO = 6;
  INLINE void apply(const Vec (&y)[4], Vec (&out)[6]) {
    const Vec a = y[0] + y[2], b = y[1] + y[3], c = y[0] + 4 * y[2], e = y[1] + 4 * y[3];
    out[0] = y[0], out[1] = a + b, out[2] = a - b;
    out[3] = c + 2 * e, out[4] = c - 2 * e, out[5] = y[3];
  }
};

template <class T, class Read, class Write>
INLINE void transform(Read read, Write write) {
  Vec half[T::TO][T::FROM], line[T::FROM], out[T::TO];
  UNROLL for (int j = 0; j < T::FROM; ++j) {
    UNROLL for (int i = 0; i < T::FROM; ++i) line[i] = read(i, j);
    T::apply(line, out);
    UNROLL for (int i = 0; i < T::TO; ++i) half[i][j] = out[i];
  }
  UNROLL for (int i = 0; i < T::TO; ++i) {
    T::apply(half[i], out);
    UNROLL for (int j = 0; j < T::TO; ++j) write(i, j, out[j]);
  }
}

// The pixels of one tile. Those beyond the image's edge point to `outside`.
template <int SIDE>
struct Tile {
  float* pixel[SIDE][SIDE];
};

class Tiles {
 public:
  explicit Tiles(const Shape& s)
      : shape(s), height(s.height + 2 * s.padding - 2), width(s.width + 2 * s.padding - 2),
        down((height + 3) / 4), across((width + 3) / 4) {}

  int64_t count() const { return shape.rows * down * across; }
  Tile<6> input(const float* x, int64_t t, float* outside) const {
    return at<6>(x, t, shape.height, shape.width, shape.inputs, shape.padding, outside);
  }
  Tile<4> output(const float* y, int64_t t, float* outside) const {
    return at<4>(y, t, height, width, shape.outputs, 0, outside);
  }

 private:
  template <int SIDE>
  Tile<SIDE> at(const float* images, int64_t t, int64_t h, int64_t w, int64_t channels, int64_t padding,
                float* outside) const {
    const int64_t row = t / (down * across), top = t / across % down * 4 - padding, left = t % across * 4 - padding;
    Tile<SIDE> tile;
    UNROLL for (int i = 0; i < SIDE; ++i)
      UNROLL for (int j = 0; j < SIDE; ++j) {
        const bool is_inside = uint64_t(top + i) < uint64_t(h) && uint64_t(left + j) < uint64_t(w);
        const int64_t offset = ((row * h + top + i) * w + left + j) * channels;
        tile.pixel[i][j] = is_inside ? const_cast<float*>(images) + offset : outside;
      }
    return tile;
  }

  const Shape shape;
  const int64_t height, width, down, across;
};

// A matrix of tiles by channels for each of the 36 points.
class Block {
 public:
  // The odd step keeps the 36 matrices in different sets of the cache.
  Block(int64_t tiles, int64_t channels)
      : channels(channels), step((tiles * channels / 16 | 1) * 16),
        memory(new Vec[(POINTS * step + 2 * channels) / LANES]) {
    std::fill_n(zeros(), 2 * channels, 0.f);
  }

  float* matrix(int point) const { return reinterpret_cast<float*>(memory.get()) + point * step; }
  float* zeros() const { return matrix(POINTS); }
  float* dropped() const { return zeros() + channels; }

  template <class T>
  void fill(int64_t t, const Tile<T::FROM>& tile) const {
    const int64_t stride = step;
    for (int64_t c = 0; c < channels; c += LANES) {
      float* to = matrix(0) + t * channels + c;
      transform<T>([&](int i, int j) { return load(tile.pixel[i][j] + c); },
                   [=](int i, int j, Vec v) { store(to + (6 * i + j) * stride, v); });
    }
  }

  template <class T, class Write>
  void drain(int64_t t, Write write) const {
    const int64_t stride = step;
    for (int64_t c = 0; c < channels; c += LANES) {
      const float* from = matrix(0) + t * channels + c;
      transform<T>([=](int i, int j) { return load(from + (6 * i + j) * stride); },
                   [&](int i, int j, Vec v) { write(i, j, c, v); });
    }
  }

  const int64_t channels, step;

 private:
  const std::unique_ptr<Vec[]> memory;
};

// to = from × filters, at each point.
void multiply_points(const Block& from, const float* filters, const Block& to, int64_t tiles) {
  const int64_t size = from.channels * to.channels;
  for (int p = 0; p < POINTS; ++p)
    multiply({from.matrix(p), from.channels, 1, filters + p * size, to.channels, to.matrix(p), to.channels, false},
             tiles, from.channels, to.channels);
}

// Enough tiles to repay reading the filters, and few enough to stay in the second cache.
constexpr int64_t TILES = 48;

}  // namespace

// filters: [36, inputs, outputs].
extern "C" void convolve(const Shape* s, const float* x, const float* filters, const float* bias, float* y) {
  const Tiles tiles(*s);
  const Block in(TILES, s->inputs), out(TILES, s->outputs);
  if (!bias) bias = out.zeros();
  for (int64_t first = 0; first < tiles.count(); first += TILES) {
    const int64_t count = std::min(TILES, tiles.count() - first);
    for (int64_t t = 0; t < count; ++t) in.fill<BTransposed>(t, tiles.input(x, first + t, in.zeros()));
    multiply_points(in, filters, out, count);
    for (int64_t t = 0; t < count; ++t) {
      const Tile<4> tile = tiles.output(y, first + t, out.dropped());
      out.drain<ATransposed>(t, [&](int i, int j, int64_t c, Vec v) { store(tile.pixel[i][j] + c, v + load(bias + c)); });
    }
  }
}

// Adds to each gradient that is not null. filters: [36, outputs, inputs]. d_filters: [36, inputs, outputs].
extern "C" void add_gradients(const Shape* s, const float* dy, const float* x, const float* filters, float* dx,
                              float* d_filters, float* d_bias) {
  const Tiles tiles(*s);
  const Block in(TILES, s->inputs), out(TILES, s->outputs);
  for (int64_t first = 0; first < tiles.count(); first += TILES) {
    const int64_t count = std::min(TILES, tiles.count() - first);
    for (int64_t t = 0; t < count; ++t) out.fill<A>(t, tiles.output(dy, first + t, out.zeros()));
    for (int64_t c = 0; d_bias && c < s->outputs; c += LANES) {
      Vec total{};  // Point (1, 1) is the sum of a tile.
      for (int64_t t = 0; t < count; ++t) total += load(out.matrix(7) + t * s->outputs + c);
      add(d_bias + c, total);
    }
    if (d_filters) {
      for (int64_t t = 0; t < count; ++t) in.fill<BTransposed>(t, tiles.input(x, first + t, in.zeros()));
      for (int p = 0; p < POINTS; ++p)
        multiply({in.matrix(p), 1, s->inputs, out.matrix(p), s->outputs, d_filters + p * s->inputs * s->outputs, s->outputs},
                 s->inputs, count, s->outputs);
    }
    if (!dx) continue;
    multiply_points(out, filters, in, count);
    for (int64_t t = 0; t < count; ++t) {
      const Tile<6> tile = tiles.input(dx, first + t, in.dropped());
      in.drain<B>(t, [&](int i, int j, int64_t c, Vec v) { add(tile.pixel[i][j] + c, v); });
    }
  }
}
