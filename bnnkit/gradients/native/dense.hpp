// The gradient of a stack of dense layers' log-likelihood. The structs mirror kernel.py.
//
// Activations are [features, rows], so every vector spans rows and no layer is too narrow for it.

enum Activation : int64_t { IDENTITY, LEAKY_RELU, TANH, SIGMOID, SILU, GELU };
enum Likelihood : int64_t { CATEGORICAL, BERNOULLI, NORMAL, HETEROSCEDASTIC, POISSON };

struct Layer {
  int64_t inputs, outputs, weight, bias;  // the last two are offsets, and -1 for none
  Activation activation;
  float slope;
};

struct Net {
  int64_t depth;
  const Layer* layers;
  Likelihood likelihood;
  int64_t is_weighted;                    // Each target is then a float, and its weight follows it.
  int64_t log_noise;                      // an offset, or -1 where `noise` is given
  const float *y_mean, *y_std, *noise;    // per column
};

struct Data {
  int64_t rows;
  const float* x;
  const void* y;  // int64 labels, or float targets
};

constexpr float HALF_LOG_2_PI = 0.91893853f, SMALLEST_SD = 1e-6f;
constexpr int64_t WIDE = 48;  // inputs from which a transposed copy pays

class Backprop {
 public:
  Backprop(const Net& net, const Data& data) : net(net), data(data) {
    most_rows = net.layers[0].inputs < WIDE ? 128 : 64;
    pitch = most_rows + LANES;  // not a power of two, which would crowd the cache's sets
    int64_t widest = 0, features = 0;
    for (int64_t l = 0; l <= net.depth; ++l) {
      int64_t width = padded(l ? net.layers[l - 1].outputs : net.layers[0].inputs);
      starts.push_back(features * pitch);
      features += width;
      if (l) widest = std::max(widest, width);
    }
    const int64_t copies = (padded(net.layers[0].inputs) + widest + 2 * LANES) * most_rows;
    memory.resize(((2 * features + 2 * widest) * pitch + copies) / LANES);
    activations = reinterpret_cast<float*>(memory.data());
    slopes = activations + features * pitch;
    delta = slopes + features * pitch;
    earlier_delta = delta + widest * pitch;
    hidden_rows = earlier_delta + widest * pitch;
    input_rows = hidden_rows + (widest + LANES) * most_rows;
  }

  // out += alpha ∇ Σ log p(y | x, w) over `rows`. Returns the sum itself.
  double add_gradient(const float* w, const int64_t* rows, int64_t count, float alpha, float* out) {
    double value = 0;
    for (int64_t start = 0; start < count; start += most_rows) {
      tile = rows + start, size = std::min(most_rows, count - start), vectors = whole_vectors(size);
      gather();
      for (int64_t l = 0; l < net.depth; ++l) forward(l, w);
      value += score(w, alpha, out);
      for (int64_t l = net.depth - 1; l >= 0; --l) backward(l, w, out);
    }
    return value;
  }

 protected:
  const Net& net;
  const Data& data;
  std::vector<Vec> memory;
  std::vector<int64_t> starts;
  float *activations, *slopes;  // The latter are kept where the activation does not tell them.
  float *delta, *earlier_delta, *hidden_rows, *input_rows;
  const int64_t* tile;
  int64_t most_rows, pitch;  // of a tile of rows, which stays in the cache
  int64_t size, vectors;

  static int64_t padded(int64_t count) { return whole_vectors(count) * LANES; }
  static int64_t row_stride(int64_t features) { return padded(features) | LANES; }
  float* level(int64_t l) { return activations + starts[l]; }

  template <class Function>
  void each_vector(int64_t features, Function function) {
    const int64_t lanes = vectors * LANES, step = pitch;
    for (int64_t f = 0; f < features * step; f += step)
      _Pragma("GCC unroll 2") for (int64_t at = f; at < f + lanes; at += LANES) function(at);
  }

  // Lanes past the tile's end repeat its last row, and `score` gives them no weight.
  int64_t row(int64_t lane) { return tile[std::min(lane, size - 1)]; }

  void gather() {
    const int64_t inputs = net.layers[0].inputs, stride = row_stride(inputs);
    const float* end = data.x + data.rows * inputs;
    float *columns = level(0), *copy = input_rows;
    const int64_t pitch = this->pitch;
    for (int64_t v = 0; v < vectors * LANES; v += LANES) {
      const float* from[LANES];
      bool is_near_end = false;
      for (int i = 0; i < LANES; ++i) {
        from[i] = data.x + row(v + i) * inputs;
        is_near_end |= end - from[i] < padded(inputs);
      }
      for (int64_t f = 0; f < inputs; f += LANES) {
        Vec block[LANES], careful[LANES];
        if (is_near_end) {
          for (int i = 0; i < LANES; ++i) careful[i] = load(from[i] + f, inputs - f);
          UNROLL for (int i = 0; i < LANES; ++i) block[i] = careful[i];
        } else {
          UNROLL for (int i = 0; i < LANES; ++i) block[i] = load(from[i] + f);
        }
        if (inputs >= WIDE)
          UNROLL for (int i = 0; i < LANES; ++i) store(copy + (v + i) * stride + f, block[i]);
        transpose(block);
        UNROLL for (int i = 0; i < LANES; ++i) store(columns + (f + i) * pitch + v, block[i]);
      }
    }
  }

  void forward(int64_t l, const float* w) {
    const Layer layer = net.layers[l];
    float* z = level(l + 1);
    const float* bias = layer.bias < 0 ? nullptr : w + layer.bias;
    multiply({w + layer.weight, layer.inputs, 1, level(l), pitch, z, pitch, false, bias},
             layer.outputs, layer.inputs, vectors * LANES);
    auto apply = [&](auto function) {
      each_vector(layer.outputs, [=](int64_t at) { store(z + at, function(load(z + at))); });
    };
    if (layer.activation == LEAKY_RELU) apply([=](Vec x) { return choose(x > 0, x, layer.slope * x); });
    if (layer.activation == TANH) apply([](Vec x) { return tanh(x); });
    if (layer.activation == SIGMOID) apply([](Vec x) { return sigmoid(x); });
    float* slope = slopes + starts[l + 1];
    if (layer.activation == SILU)
      each_vector(layer.outputs, [=](int64_t at) {
        const Vec x = load(z + at), gate = sigmoid(x), a = x * gate;
        store(z + at, a), store(slope + at, gate + a * (1 - gate));
      });
    if (layer.activation == GELU)
      each_vector(layer.outputs, [=](int64_t at) {
        const Vec x = load(z + at), bell = exp(-0.5f * x * x), tail = bell * scaled_normal_tail(x);
        const Vec gate = choose(x > 0, 1 - tail, tail);
        store(z + at, x * gate), store(slope + at, gate + 0.39894228f * x * bell);
      });
  }

  // Sets delta to alpha times the log-likelihood's gradient in the outputs.
  double score(const float* w, float alpha, float* out) {
    const int64_t outputs = net.layers[net.depth - 1].outputs;
    const Likelihood kind = net.likelihood;
    const int64_t columns = kind == CATEGORICAL ? 1 : kind == HETEROSCEDASTIC ? outputs / 2 : outputs;
    Vec value{};
    for (int64_t c = 0; c < columns; ++c) {
      const float log_sd = kind != NORMAL ? 0 : net.log_noise < 0 ? std::log(net.noise[c]) : w[net.log_noise + c];
      const float precision = std::exp(-log_sd);
      Vec in_noise{};
      for (int64_t v = 0; v < vectors * LANES; v += LANES) {
        Vec weight = choose(lane_numbers() < int32_t(size - v), splat(1), Vec{}), y, slope;
        if (net.is_weighted) {
          y = targets<float>(v, 2 * c, 2 * columns), weight *= targets<float>(v, 2 * c + 1, 2 * columns);
        } else {
          y = kind <= BERNOULLI ? targets<int64_t>(v, c, columns) : targets<float>(v, c, columns);
        }
        const float* f = level(net.depth) + c * pitch + v;
        float* to = delta + c * pitch + v;
        const Vec z = load(f);
        if (kind == CATEGORICAL) {
          value += weight * categorical(f, y, outputs, alpha * weight, to);
          continue;
        }
        if (kind == BERNOULLI) {
          value -= weight * (y * softplus(-z) + (1 - y) * softplus(z));
          slope = y * sigmoid(-z) - (1 - y) * sigmoid(z);
        } else if (kind == POISSON) {
          const Vec rate = exp(z);
          value += weight * (y * z - rate - log_factorial(y));
          slope = y - rate;
        } else if (kind == NORMAL) {
          const Vec r = (y - net.y_mean[c] - net.y_std[c] * z) * precision;
          value -= weight * (0.5f * r * r + (log_sd + HALF_LOG_2_PI));
          slope = r * (net.y_std[c] * precision);
          in_noise += weight * (r * r - 1);
        } else {
          const Vec raw = load(f + columns * pitch), sd = softplus(raw) + SMALLEST_SD, inverse = 1 / sd;
          const Vec r = ((y - net.y_mean[c]) * (1 / net.y_std[c]) - z) * inverse;
          value -= weight * (0.5f * r * r + log(sd * net.y_std[c]) + HALF_LOG_2_PI);
          slope = r * inverse;
          store(to + columns * pitch, alpha * weight * (r * r - 1) * inverse * sigmoid(raw));
        }
        store(to, alpha * weight * slope);
      }
      if (net.log_noise >= 0) out[net.log_noise + c] += alpha * sum(in_noise);
    }
    return sum(value);
  }

  template <class Stored>
  Vec targets(int64_t v, int64_t column, int64_t columns) {
    const Stored* y = static_cast<const Stored*>(data.y) + column;
    volatile float each[LANES];  // keeps the compiler from gather instructions, which are slower
    UNROLL for (int i = 0; i < LANES; ++i) each[i] = y[row(v + i) * columns];
    return load(const_cast<const float*>(each));
  }

  Vec categorical(const float* logits, Vec label, int64_t classes, Vec scale, float* to) {
    Vec top = load(logits), total{}, chosen{};
    for (int64_t c = 1; c < classes; ++c) {
      Vec z = load(logits + c * pitch);
      top = choose(z > top, z, top);
    }
    for (int64_t c = 0; c < classes; ++c) {
      Vec z = load(logits + c * pitch) - top, weight = exp(z);
      store(to + c * pitch, weight);
      total += weight;
      chosen = choose(label == float(c), z, chosen);
    }
    const Vec share = scale / total;
    for (int64_t c = 0; c < classes; ++c) {
      float* at = to + c * pitch;
      store(at, choose(label == float(c), scale, Vec{}) - share * load(at));
    }
    return chosen - log(total) + 0 * total;  // The last term keeps a NaN that log would lose.
  }

  void backward(int64_t l, const float* w, float* out) {
    const Layer layer = net.layers[l];
    const float* a = level(l + 1);
    float* d = delta;
    auto chain = [&](auto function) {
      each_vector(layer.outputs, [=](int64_t at) { store(d + at, function(load(a + at), load(d + at))); });
    };
    if (layer.activation == LEAKY_RELU) chain([=](Vec a, Vec d) { return choose(a > 0, d, layer.slope * d); });
    if (layer.activation == TANH) chain([](Vec a, Vec d) { return d * (1 - a * a); });
    if (layer.activation == SIGMOID) chain([](Vec a, Vec d) { return d * a * (1 - a); });
    if (layer.activation == SILU || layer.activation == GELU) {
      a = slopes + starts[l + 1];
      chain([](Vec slope, Vec d) { return d * slope; });
    }
    if (layer.bias >= 0) add_row_sums(layer.outputs, out + layer.bias);
    if (layer.inputs < WIDE) {
      multiply_rows(d, layer.outputs, level(l), layer.inputs, pitch, vectors, out + layer.weight);
    } else {
      const float* rows = l ? by_rows(level(l), layer.inputs) : input_rows;
      multiply({d, pitch, 1, rows, row_stride(layer.inputs), out + layer.weight, layer.inputs},
               layer.outputs, size, layer.inputs);
    }
    if (l == 0) return;
    multiply({w + layer.weight, 1, layer.inputs, d, pitch, earlier_delta, pitch, false},
             layer.inputs, layer.outputs, vectors * LANES);
    std::swap(delta, earlier_delta);
  }

  void add_row_sums(int64_t features, float* out) {
    for (int64_t f = 0; f < features; f += LANES) {
      Vec totals[LANES] = {};
      for (int64_t v = 0; v < vectors * LANES; v += LANES)
        UNROLL for (int i = 0; i < LANES; ++i) totals[i] += load(delta + (f + i) * pitch + v);
      const Vec sums = sum_each(totals);
      for (int i = 0; i < LANES && f + i < features; ++i) out[f + i] += sums[i];
    }
  }

  const float* by_rows(const float* columns, int64_t features) {
    float* copy = hidden_rows;
    const int64_t stride = row_stride(features);
    for (int64_t v = 0; v < vectors * LANES; v += LANES)
      for (int64_t f = 0; f < features; f += LANES) {
        Vec block[LANES];
        UNROLL for (int i = 0; i < LANES; ++i) block[i] = load(columns + (f + i) * pitch + v);
        transpose(block);
        UNROLL for (int i = 0; i < LANES; ++i) store(copy + (v + i) * stride + f, block[i]);
      }
    return copy;
  }
};
