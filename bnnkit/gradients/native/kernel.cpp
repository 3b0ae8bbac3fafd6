// What Python calls. Each call serves one chain, and shares nothing with any other call.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "simd.hpp"
#include "random.hpp"
#include "products.hpp"
#include "dense.hpp"

enum Family : int64_t { GAUSSIAN, LAPLACE, STUDENT_T };

// At d = w - centre, ∇ log p is -a d, or -a sign(d), or -a d / (b + d²).
struct Site {
  int64_t offset, size;
  Family family;
  float a, b, mass;
  const float* centre;  // null for zero
};

// m ← decay m + spread sqrt(M) ξ + kick ∇ log p(w), then w ← w + drift m / M.
struct Move {
  float decay, spread, kick, drift;
};

template <class Function>
INLINE void each_vector(int64_t size, Function function) {
  int64_t at = 0;
  for (; at + LANES <= size; at += LANES) function(at, LANES);
  if (at < size) function(at, size - at);
}

static void thermalise_and_add_prior(const Site site, const Move move, Normals& stream,
                                     const float* w, float* m) {
  const float spread = move.spread * std::sqrt(site.mass), pull = move.kick * site.a;
  Normals normals = stream;  // a local copy stays in registers
  each_vector(site.size, [&](int64_t at, int64_t count) __attribute__((always_inline)) {
    Vec d = load(w + at, count);
    if (site.centre) d -= load(site.centre + at, count);
    if (site.family == LAPLACE) d = choose(d > 0, splat(1), choose(d < 0, splat(-1), d));
    if (site.family == STUDENT_T) d /= site.b + d * d;
    Vec momentum = move.decay * load(m + at, count) - pull * d;
    if (spread) momentum += spread * normals.next();
    store(m + at, momentum, count);
  });
  stream = normals;
}

extern "C" double add_gradient(const Net* net, const Data* batch, const float* w, float alpha,
                               float* out) {
  std::vector<int64_t> rows(batch->rows);
  std::iota(rows.begin(), rows.end(), 0);
  return Backprop(*net, *batch).add_gradient(w, rows.data(), batch->rows, alpha, out);
}

// Takes `steps` moves from step `first` of the run, and writes each batch's log-likelihood.
extern "C" void advance(const Net* net, const Data* data, int64_t per_epoch, const Site* sites,
                        int64_t num_sites, const Move* moves, int64_t first, int64_t steps,
                        uint64_t seed, int64_t chain, float* w, float* m, float* values) {
  Backprop backprop(*net, *data);
  Normals normals(Stream(seed, 2 * chain, first));
  std::vector<int64_t> order(data->rows);
  std::iota(order.begin(), order.end(), 0);
  const int64_t shortest = data->rows / per_epoch, longer = data->rows % per_epoch;
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t epoch = (first + step) / per_epoch, batch = (first + step) % per_epoch;
    if (per_epoch > 1 && (batch == 0 || step == 0))
      Stream(seed, 2 * chain + 1, epoch).permutation(order.data(), data->rows);
    const int64_t* rows = order.data() + batch * shortest + std::min(batch, longer);
    const int64_t count = shortest + (batch < longer);
    const Move move = moves[step];
    for (const Site* site = sites; site < sites + num_sites; ++site)
      thermalise_and_add_prior(*site, move, normals, w + site->offset, m + site->offset);
    values[step] = backprop.add_gradient(w, rows, count, move.kick * data->rows / count, m);
    for (const Site* site = sites; site < sites + num_sites; ++site) {
      const float speed = move.drift / site->mass, *momentum = m + site->offset;
      float* position = w + site->offset;
      each_vector(site->size, [=](int64_t at, int64_t count) __attribute__((always_inline)) {
        store(position + at, load(position + at, count) + speed * load(momentum + at, count), count);
      });
    }
  }
}
