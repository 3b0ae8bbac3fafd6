// The gradient of a stack of dense layers' log-likelihood. The structs mirror kernel.py.
//
// Activations are [features, rows], so every vector spans rows and no layer is too narrow for it.

enum Activation : int64_t { IDENTITY, LEAKY_RELU, TANH, SIGMOID };
enum Likelihood : int64_t { CATEGORICAL, BERNOULLI, NORMAL };

struct Layer {
  int64_t inputs, outputs, weight, bias;  // the last two are offsets, and -1 for none
  Activation activation;
  float slope;
};

struct Net {
  int64_t depth;
  const Layer* layers;
  Likelihood likelihood;
  int64_t log_noise;                      // an offset, or -1 where `noise` is given
  const float *y_mean, *y_std, *noise;    // per column
};

struct Data {
  int64_t rows;
  const float* x;
  const void* y;  // int64 labels, or float targets
};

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
    memory.resize(((features + 2 * widest) * pitch + copies) / LANES);
    activations = reinterpret_cast<float*>(memory.data());
    delta = activations + features * pitch;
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

 private:
  const Net& net;
  const Data& data;
  std::vector<Vec> memory;
  std::vector<int64_t> starts;
  float *activations, *delta, *earlier_delta, *hidden_rows, *input_rows;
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
  }

  // Sets delta to alpha times the log-likelihood's gradient in the outputs.
  double score(const float* w, float alpha, float* out) {
    const int64_t columns = net.layers[net.depth - 1].outputs;
    Vec value{};
    for (int64_t v = 0; v < vectors * LANES; v += LANES) {
      const Vec counts = choose(lane_numbers() < int32_t(size - v), splat(1), Vec{});
      const float* f = level(net.depth) + v;
      if (net.likelihood == CATEGORICAL) {
        value += counts * categorical(f, targets<int64_t>(v, 0, 1), columns, alpha * counts, delta + v);
        continue;
      }
      for (int64_t c = 0; c < columns; ++c) {
        Vec z = load(f + c * pitch), slope;
        if (net.likelihood == BERNOULLI) {
          const Vec sign = 2 * targets<int64_t>(v, c, columns) - 1, margin = sign * z;
          const Vec shortfall = choose(margin > 0, Vec{}, margin);
          value += counts * (shortfall - log(1 + exp(2 * shortfall - margin)));
          slope = sign * sigmoid(-margin);
        } else {
          const float log_sd = net.log_noise < 0 ? std::log(net.noise[c]) : w[net.log_noise + c];
          const float precision = std::exp(-log_sd);
          const Vec r = (targets<float>(v, c, columns) - net.y_mean[c] - net.y_std[c] * z) * precision;
          value -= counts * (0.5f * r * r + (log_sd + 0.91893853f));  // log(2π) / 2
          slope = r * (net.y_std[c] * precision);
          if (net.log_noise >= 0) out[net.log_noise + c] += alpha * sum(counts * (r * r - 1));
        }
        store(delta + c * pitch + v, alpha * counts * slope);
      }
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

  Vec categorical(const float* logits, Vec label, int64_t classes, Vec scale, float* slopes) {
    Vec top = load(logits), total{}, chosen{};
    for (int64_t c = 1; c < classes; ++c) {
      Vec z = load(logits + c * pitch);
      top = choose(z > top, z, top);
    }
    for (int64_t c = 0; c < classes; ++c) {
      Vec z = load(logits + c * pitch) - top, weight = exp(z);
      store(slopes + c * pitch, weight);
      total += weight;
      chosen = choose(label == float(c), z, chosen);
    }
    const Vec share = scale / total;
    for (int64_t c = 0; c < classes; ++c) {
      float* at = slopes + c * pitch;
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
