// Langevin steps of one dense layer under a dense mass. The structs mirror linear.py.
//
// Weights, products and normal residuals are doubles, as collinear columns cancel in them.

constexpr int WIDE_LANES = LANES / 2;
typedef double Doubles __attribute__((vector_size(4 * LANES), aligned(8), may_alias));

static double dot(const double* a, const double* b, int64_t count) {
  Doubles total{};
  double rest = 0;
  int64_t i = 0;
  for (; i + WIDE_LANES <= count; i += WIDE_LANES)
    total += *reinterpret_cast<const Doubles*>(a + i) * *reinterpret_cast<const Doubles*>(b + i);
  for (; i < count; ++i) rest += a[i] * b[i];
  UNROLL for (int lane = 0; lane < WIDE_LANES; ++lane) rest += total[lane];
  return rest;
}

// An entry of w: a weight, row by row, or the log of a noise. `a` and `b` are as in `Site`.
struct Entry {
  int64_t place;  // in the position
  Family family;
  double a, b, centre;
};

struct LinearModel {
  const Net* net;  // for its likelihood, and the number of outputs
  const Data* data;
  int64_t features, stride;  // The rows of `x` are padded with zeros, to whole vectors.
  const double *x, *z_scores;  // the latter of normal targets
  int64_t size, count;         // of the position, and of the entries
  const Entry *entries, *priors;  // the latter for each place of the position
  int64_t depth;
  const int64_t* scales;  // for each entry, the places of `depth` log scales. -1 is none.
};

struct LinearPlan {
  int64_t steps, per_epoch;
  const double (*moves)[4];  // as `Move`
};

class LinearGradient : Backprop {
 public:
  explicit LinearGradient(const LinearModel& model)
      : Backprop(*model.net, *model.data), model(model), outputs(net.layers[0].outputs),
        matrix(outputs * model.stride), sums(matrix), products(outputs * most_rows) {}

  // out = ∇ Σ log p(y | x, w) over `rows`, unless it is null. Returns the sum itself.
  double gradient(const double* w, const int64_t* rows, int64_t count, double* out) {
    const int64_t features = model.features, stride = model.stride, weights = outputs * features;
    for (int64_t c = 0; c < outputs; ++c) std::copy_n(w + c * features, features, &matrix[c * stride]);
    std::fill(sums.begin(), sums.end(), 0.);
    if (out) std::fill(out + weights, out + model.count, 0.);
    double value = 0;
    for (int64_t start = 0; start < count; start += most_rows) {
      tile = rows + start, size = std::min(most_rows, count - start), vectors = whole_vectors(size);
      for (int64_t c = 0; c < outputs; ++c) forward(&matrix[c * stride], &products[c * most_rows]);
      value += net.likelihood == NORMAL ? normal(w + weights, out ? out + weights : out) : in_floats();
      if (!out) continue;
      for (int64_t c = 0; c < outputs; ++c) backward(&products[c * most_rows], &sums[c * stride]);
    }
    for (int64_t c = 0; out && c < outputs; ++c) std::copy_n(&sums[c * stride], features, out + c * features);
    return value;
  }

 private:
  static constexpr int ROWS = 4;  // at a time
  const LinearModel& model;
  const int64_t outputs;
  std::vector<double> matrix, sums, products;  // The last are the outputs, and then their slopes.

  static const Doubles& at(const double* from) { return *reinterpret_cast<const Doubles*>(from); }

  void forward(const double* w, double* to) {
    for (int64_t i = 0; i < size; i += ROWS) {
      const double* x[ROWS];
      Doubles total[ROWS] = {};
      UNROLL for (int r = 0; r < ROWS; ++r) x[r] = model.x + row(i + r) * model.stride;
      for (int64_t f = 0; f < model.stride; f += WIDE_LANES)
        UNROLL for (int r = 0; r < ROWS; ++r) total[r] += at(x[r] + f) * at(w + f);
      UNROLL for (int r = 0; r < ROWS; ++r) {
        double each = 0;
        UNROLL for (int lane = 0; lane < WIDE_LANES; ++lane) each += total[r][lane];
        to[i + r] = each;
      }
    }
  }

  void backward(const double* slopes, double* to) {
    for (int64_t i = 0; i < size; i += ROWS) {
      const double* x[ROWS];
      double slope[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r)
        x[r] = model.x + row(i + r) * model.stride, slope[r] = i + r < size ? slopes[i + r] : 0;
      for (int64_t f = 0; f < model.stride; f += WIDE_LANES) {
        Doubles total{};
        UNROLL for (int r = 0; r < ROWS; ++r) total += slope[r] * at(x[r] + f);
        *reinterpret_cast<Doubles*>(to + f) += total;
      }
    }
  }

  double normal(const double* log_noise, double* in_noise) {
    const float* packed = static_cast<const float*>(data.y);
    double value = 0;
    for (int64_t c = 0; c < outputs; ++c) {
      const double log_sd = net.log_noise < 0 ? std::log(net.noise[c]) : log_noise[c];
      const double precision = net.y_std[c] * std::exp(-log_sd);
      double *each = &products[c * most_rows], squares = 0, total = 0;
      for (int64_t i = 0; i < size; ++i) {
        const int64_t target = tile[i] * outputs + c;
        const double weight = net.is_weighted ? packed[2 * target + 1] : 1;
        const double r = (model.z_scores[target] - each[i]) * precision;
        each[i] = weight * r * precision;
        squares += weight * r * r, total += weight;
      }
      value -= squares / 2 + total * (log_sd + HALF_LOG_2_PI);
      if (in_noise && net.log_noise >= 0) in_noise[c] += squares - total;
    }
    return value;
  }

  double in_floats() {
    for (int64_t c = 0; c < outputs; ++c) {
      float* to = level(1) + c * pitch;
      std::copy_n(&products[c * most_rows], size, to);
      std::fill(to + size, to + vectors * LANES, to[size - 1]);
    }
    const double value = score(nullptr, 1, nullptr);
    for (int64_t c = 0; c < outputs; ++c) std::copy_n(delta + c * pitch, size, &products[c * most_rows]);
    return value;
  }
};

// ∇ log p(z), as `pull` gives it for floats.
static double prior_slope(const Entry& entry, double d) {
  if (entry.family == LAPLACE) return -entry.a * ((d > 0) - (d < 0));
  if (entry.family == STUDENT_T) return -entry.a * d / (entry.b + d * d);
  return -entry.a * (entry.family == SECANT ? std::tanh(entry.a * d) : d);
}

// The momentum p is whitened by the upper triangular root R: a kick adds R' g, and a drift R p.
class LinearLangevin {
 public:
  LinearLangevin(const LinearModel& model, const double* root, const double* factors)
      : model(model), likelihood(model), root(root), factors(factors), w(model.count), force(w),
        whitened(w) {}

  // B. Returns the log-likelihood of `rows`.
  double kick(double size, const int64_t* rows, int64_t batch, const double* z, double* p) {
    const int64_t count = model.count;
    const Entry* entries = model.entries;
    for (int64_t i = 0; i < count; ++i)
      w[i] = entries[i].centre + factors[i] * (z[entries[i].place] - entries[i].centre);
    const double value = likelihood.gradient(w.data(), rows, batch, force.data());
    const double share = double(model.data->rows) / batch;
    for (int64_t i = 0; i < count; ++i) whitened[i] = p[entries[i].place];
    for (int64_t i = 0; i < count; ++i) {
      const double prior = prior_slope(entries[i], z[entries[i].place] - entries[i].centre);
      const double impulse = size * (share * factors[i] * force[i] + prior), *line = root + i * count;
      for (int64_t j = i; j < count; ++j) whitened[j] += impulse * line[j];
      p[entries[i].place] = whitened[i];
    }
    return value;
  }

  // A O A, right after a kick.
  void drift(double size, double decay, double spread, Normals& normals, double* z, double* p) {
    for (int64_t at = 0; at < model.size; at += LANES) {
      const Vec noise = spread ? normals.next() : Vec{};
      for (int i = 0; i < LANES && at + i < model.size; ++i) p[at + i] = decay * p[at + i] + spread * noise[i];
    }
    const int64_t count = model.count;
    for (int64_t i = 0; i < count; ++i) whitened[i] += p[model.entries[i].place];
    for (int64_t i = 0; i < count; ++i)
      z[model.entries[i].place] += size / 2 * dot(root + i * count + i, &whitened[i], count - i);
  }

 private:
  const LinearModel& model;
  LinearGradient likelihood;
  const double *const root, *const factors;
  std::vector<double> w, force, whitened;
};
