// The priors and their latent scales, on top of the likelihood. The structs mirror steps.py.

enum Family : int64_t { GAUSSIAN, LAPLACE, STUDENT_T, SECANT };

// A log scale u of a [rows, columns] site. Its entry for (r, c) is at offset + r row + c column.
struct Scale {
  int64_t offset, size, row, column;  // `column` is 0 or 1
};

// At d = z - centre, ∇ log p is -a times d, or sign(d), or d / (b + d²), or tanh(a d).
struct Site {
  int64_t offset, size, columns;
  Family family;
  float a, b;
  const float* centre;  // null for zero
  int64_t num_scales;
  const Scale* scales;
};

struct Model {
  const Net* net;
  const Data* data;
  int64_t size, num_sites;
  const Site* sites;

  const Site* begin() const { return sites; }
  const Site* end() const { return sites + num_sites; }
};

template <class Function>
INLINE void each_vector(int64_t size, Function function) {
  int64_t at = 0;
  for (; at + LANES <= size; at += LANES) function(at, LANES);
  if (at < size) function(at, size - at);
}
#define VECTOR(...) (int64_t at, int64_t count) __attribute__((always_inline)) { __VA_ARGS__; }

INLINE Vec first_lanes(Vec v, int64_t count) { return choose(lane_numbers() < int32_t(count), v, Vec{}); }

INLINE Vec deviation(const Site& site, const float* z, int64_t at, int64_t count) {
  const Vec value = load(z + site.offset + at, count);
  return site.centre ? value - load(site.centre + at, count) : value;
}

// -∇ log p, over a.
INLINE Vec pull(const Site& site, Vec d) {
  if (site.family == LAPLACE) return choose(d > 0, splat(1), choose(d < 0, splat(-1), d));
  if (site.family == STUDENT_T) return d / (site.b + d * d);
  return site.family == SECANT ? tanh(site.a * d) : d;
}

// -log p, up to a constant.
INLINE Vec energy(const Site& site, Vec d) {
  const Vec far = site.a * choose(d < 0, -d, d);
  if (site.family == STUDENT_T) return 0.5f * site.a * log(1 + d * d / site.b);
  if (site.family == SECANT) return far + log(1 + exp(-2 * far));
  return site.family == LAPLACE ? far : 0.5f * site.a * d * d;
}

// The density of the non-centred position z, whose weights are centre + exp(Σ u) (z - centre).
class Joint {
 public:
  explicit Joint(const Model& model) : model(model), backprop(*model.net, *model.data) {
    if (std::any_of(model.begin(), model.end(), [](const Site& s) { return s.num_scales; }))
      for (auto* buffer : {&weights, &factors, &gradient}) buffer->resize(model.size);
  }

  // out += alpha ∇ Σ log p(y | x, z) over `rows`. Returns the sum itself.
  double add_likelihood(const float* z, const int64_t* rows, int64_t count, float alpha, float* out) {
    if (weights.empty()) return backprop.add_gradient(z, rows, count, alpha, out);
    for (const Site& site : model) apply_scales(site, z);
    const double value = backprop.add_gradient(weights.data(), rows, count, alpha, gradient.data());
    for (const Site& site : model) carry_back(site, out);
    return value;
  }

  // out = ∇ log p(z). Returns log p(z), up to a constant.
  double prior(const float* z, float* out) const {
    double value = 0;
    for (const Site site : model)
      for (int64_t start = 0; start < site.size; start += STRETCH) {
        Vec total{};
        each_vector(std::min(STRETCH, site.size - start), [&] VECTOR(
          const Vec d = deviation(site, z, start + at, count);
          store(out + site.offset + start + at, -site.a * pull(site, d), count);
          total += first_lanes(energy(site, d), count)));
        value -= sum(total);
      }
    return value;
  }

 private:
  static constexpr int64_t STRETCH = 512;  // terms that are summed in float32
  const Model& model;
  Backprop backprop;
  std::vector<float> weights, factors, gradient;  // At a log scale u, `factors` holds exp(u).

  // Of the site's entries from `at` on, which lie in one row.
  Vec factor(const Site& site, int64_t row, int64_t at, int64_t count) const {
    Vec product = splat(1);
    for (const Scale* s = site.scales; s < site.scales + site.num_scales; ++s) {
      const float* from = factors.data() + s->offset + row * s->row;
      product *= s->column ? load(from + at, count) : splat(*from);
    }
    return product;
  }

  void apply_scales(const Site site, const float* z) {
    float* w = weights.data() + site.offset;
    if (!site.num_scales) return void(std::copy_n(z + site.offset, site.size, w));
    for (const Scale* s = site.scales; s < site.scales + site.num_scales; ++s)
      each_vector(s->size, [&] VECTOR(
        store(factors.data() + s->offset + at, exp(load(z + s->offset + at, count)), count)));
    for (int64_t row = 0, start = 0; start < site.size; ++row, start += site.columns)
      each_vector(site.columns, [&] VECTOR(
        const Vec d = factor(site, row, at, count) * deviation(site, z, start + at, count);
        store(w + start + at, site.centre ? d + load(site.centre + start + at, count) : d, count)));
  }

  // The chain rule. It leaves the site's `gradient` at zero for the next batch.
  void carry_back(const Site site, float* out) {
    float *g = gradient.data() + site.offset, *to = out + site.offset;
    const Scale* const last = site.scales + site.num_scales;
    for (int64_t row = 0, start = 0; start < site.size; ++row, start += site.columns) {
      Vec total{};
      each_vector(site.columns, [&] VECTOR(
        const Vec slope = load(g + start + at, count);
        const Vec in_scale = slope * deviation(site, weights.data(), start + at, count);
        store(g + start + at, Vec{}, count);
        add(to + start + at, slope * factor(site, row, at, count), count);
        total += in_scale;
        for (const Scale* s = site.scales; s < last; ++s)
          if (s->column) add(out + s->offset + row * s->row + at, in_scale, count)));
      for (const Scale* s = site.scales; s < last; ++s)
        if (!s->column) out[s->offset + row * s->row] += sum(total);
    }
  }
};
