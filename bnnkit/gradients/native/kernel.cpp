// What Python calls. Each call serves one chain, and shares nothing with any other call.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "simd.hpp"
#include "random.hpp"
#include "products.hpp"
#include "dense.hpp"
#include "joint.hpp"
#include "linear.hpp"
#include "linear_scales.hpp"
#include "eigenbasis.hpp"
#include "isokinetic.hpp"

// m ← decay m + spread sqrt(M) ξ + kick ∇ log p(w), then w ← w + drift m / M.
struct Move {
  float decay, spread, kick, drift;
};

struct LangevinPlan {
  int64_t steps, per_epoch;
  const Move* moves;
  const float* mass;  // per site
};

static void thermalise_and_add_prior(const Site site, float mass, const Move move, Normals& stream,
                                     const float* w, float* m) {
  const float spread = move.spread * std::sqrt(mass), strength = move.kick * site.a;
  Normals normals = stream;  // a local copy stays in registers
  each_vector(site.size, [&] VECTOR(
    Vec momentum = move.decay * load(m + at, count) - strength * pull(site, deviation(site, w, at, count));
    if (spread) momentum += spread * normals.next();
    store(m + at, momentum, count)));
  stream = normals;
}

extern "C" double add_gradient(const Net* net, const Data* batch, const float* w, float alpha,
                               float* out) {
  std::vector<int64_t> rows(batch->rows);
  std::iota(rows.begin(), rows.end(), 0);
  return Backprop(*net, *batch).add_gradient(w, rows.data(), batch->rows, alpha, out);
}

extern "C" void move_scales(const LinearModel* model, const ScalePlan* plan, double* z,
                            const int64_t* places, const double* steps, const double* thresholds) {
  ScaleMoves moves(*model, *plan, z);
  for (int64_t i = 0; i < plan->moves; ++i) moves.move(places[i], steps[i], thresholds[i]);
}

// One chain's batches, which depend only on the seed and the step.
class Batches {
 public:
  Batches(int64_t total, int64_t per_epoch, uint64_t seed, int64_t chain)
      : order(total), per_epoch(per_epoch), seed(seed), chain(chain) {
    std::iota(order.begin(), order.end(), 0);
  }

  std::pair<const int64_t*, int64_t> at(int64_t step) {
    const int64_t total = order.size(), batch = step % per_epoch;
    if (per_epoch > 1 && epoch != step / per_epoch)
      Stream(seed, 2 * chain + 1, epoch = step / per_epoch).permutation(order.data(), total);
    const int64_t shortest = total / per_epoch, longer = total % per_epoch;
    return {order.data() + batch * shortest + std::min(batch, longer), shortest + (batch < longer)};
  }

 private:
  std::vector<int64_t> order;
  const int64_t per_epoch;
  const uint64_t seed;
  const int64_t chain;
  int64_t epoch = -1;
};

// The samplers take steps from step `first` of the run, and write each one's log-likelihood.
extern "C" void linear_langevin(const LinearModel* model, const LinearPlan* plan, int64_t first,
                                uint64_t seed, int64_t chain, double* z, double* p,
                                const double* root, const double* factors, double* values) {
  LinearLangevin dynamics(*model, root, factors);
  Normals normals(Stream(seed, 2 * chain, first));
  Batches batches(model->data->rows, plan->per_epoch, seed, chain);
  for (int64_t step = 0; step < plan->steps; ++step) {
    const auto [rows, size] = batches.at(first + step);
    const auto [decay, spread, kick, drift] = plan->moves[step];
    values[step] = dynamics.kick(kick, rows, size, z, p);
    dynamics.drift(drift, decay, spread, normals, z, p);
  }
}

extern "C" void langevin(const Model* model, const LangevinPlan* plan, int64_t first, uint64_t seed,
                         int64_t chain, float* w, float* m, float* values) {
  Joint joint(*model);
  Normals normals(Stream(seed, 2 * chain, first));
  const int64_t total = model->data->rows;
  Batches batches(total, plan->per_epoch, seed, chain);
  for (int64_t step = 0; step < plan->steps; ++step) {
    const auto [rows, size] = batches.at(first + step);
    const Move move = plan->moves[step];
    const float* mass = plan->mass;
    for (const Site& site : *model) thermalise_and_add_prior(site, *mass++, move, normals, w, m + site.offset);
    values[step] = joint.add_likelihood(w, rows, size, move.kick * total / size, m);
    mass = plan->mass;
    for (const Site& site : *model) {
      const float speed = move.drift / *mass++, *momentum = m + site.offset;
      float* position = w + site.offset;
      each_vector(site.size, [=] VECTOR(add(position + at, speed * load(momentum + at, count), count)));
    }
  }
}

extern "C" void isokinetic(const Model* model, const IsokineticPlan* plan, int64_t first,
                           uint64_t seed, int64_t chain, float* z, float* u, const float* scale,
                           const float* vectors, const float* step_size, float* squared_force,
                           float* values, float* errors) {
  Isokinetic dynamics(*model, *plan, z, u, scale, vectors);
  Normals normals(Stream(seed, 2 * chain, first));
  for (int64_t step = 0; step < plan->steps; ++step) {
    dynamics.refresh(plan->decay, normals);
    errors[step] = dynamics.step(*step_size * plan->factors[step], plan->largest_error);
    values[step] = dynamics.log_likelihood;
    dynamics.add_squared_force(squared_force);
  }
}
