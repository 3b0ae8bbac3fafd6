// Moves of a linear model's latent scales. mcmc/linear/scales.py explains and repeats them.

struct ScalePlan {
  int64_t moves;
  double temperature;
  const double *information, *pull, *precision;
};

// -log p(z), up to a constant, as `energy` gives it for floats.
static double prior_energy(const Entry& entry, double z) {
  const double d = z - entry.centre, far = entry.a * std::abs(d);
  if (entry.family == STUDENT_T) return entry.a * std::log1p(d * d / entry.b) / 2;
  if (entry.family == SECANT) return far + std::log1p(std::exp(-2 * far));
  return entry.family == LAPLACE ? far : entry.a * d * d / 2;
}

class ScaleMoves {
 public:
  ScaleMoves(const LinearModel& model, const ScalePlan& plan, double* position)
      : model(model), plan(plan), count(model.count), position(position), likelihood(model),
        rows(model.data->rows), w(count), whitened(count), now(count), proposed(count) {
    std::iota(rows.begin(), rows.end(), 0);
    factorise(now);
    for (int64_t i = 0; i < count; ++i) now.z[i] = position[model.entries[i].place];
    for (int64_t i = 0; i < count; ++i) {  // L' (z - m), where L' m = L⁻¹ D pull
      const double deviation = now.z[i] - model.entries[i].centre;
      whitened[i] -= now.half_mean[i];
      for (int64_t j = 0; j <= i; ++j) whitened[j] += now.lower[i * count + j] * deviation;
    }
    evaluate(now);
  }

  void move(int64_t place, double step, double threshold) {
    const double before = position[place];
    position[place] += step;
    factorise(proposed);
    std::vector<double>& z = proposed.z;
    for (int64_t i = 0; i < count; ++i) z[i] = proposed.half_mean[i] + whitened[i];
    for (int64_t i = count - 1; i >= 0; --i) {
      const double* line = &proposed.lower[i * count];
      const double deviation = z[i] / line[i];
      for (int64_t j = 0; j < i; ++j) z[j] -= line[j] * deviation;
      z[i] = deviation + model.entries[i].centre;
    }
    evaluate(proposed);
    const Entry& prior = model.priors[place];
    const double cost = prior_energy(prior, position[place]) - prior_energy(prior, before);
    if (threshold < proposed.log_density - now.log_density - cost / plan.temperature) {
      std::swap(now, proposed);
      for (int64_t i = 0; i < count; ++i) position[model.entries[i].place] = now.z[i];
    } else {
      position[place] = before;
    }
  }

 private:
  struct State {
    explicit State(int64_t count) : factors(count), half_mean(count), z(count), lower(count * count) {}
    std::vector<double> factors, half_mean, z, lower;  // L L' is the mass, and D the factors.
    double log_density;                                // with the log Jacobian
  };

  const LinearModel& model;
  const ScalePlan& plan;
  const int64_t count;
  double* const position;
  LinearGradient likelihood;
  std::vector<int64_t> rows;
  std::vector<double> w, whitened;
  State now, proposed;

  // A mass that is not positive definite gives NaN, which rejects the move.
  void factorise(State& state) const {
    for (int64_t i = 0; i < count; ++i) {
      double log_factor = 0;
      for (int64_t k = 0; k < model.depth; ++k)
        if (const int64_t place = model.scales[i * model.depth + k]; place >= 0) log_factor += position[place];
      const double factor = state.factors[i] = std::exp(log_factor), *information = plan.information + i * count;
      double* line = &state.lower[i * count];
      for (int64_t j = 0; j < i; ++j) {
        const double* earlier = &state.lower[j * count];
        line[j] = (factor * state.factors[j] * information[j] - dot(line, earlier, j)) / earlier[j];
      }
      const double diagonal = (factor * factor * information[i] + plan.precision[i]) * (1 + 1e-15 * count);
      line[i] = std::sqrt(diagonal - dot(line, line, i));
      state.half_mean[i] = (factor * plan.pull[i] - dot(line, state.half_mean.data(), i)) / line[i];
    }
  }

  void evaluate(State& state) {
    double energy = 0, log_determinant = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Entry& entry = model.entries[i];
      w[i] = entry.centre + state.factors[i] * (state.z[i] - entry.centre);
      energy += prior_energy(entry, state.z[i]);
      log_determinant += std::log(state.lower[i * count + i]);
    }
    const double value = likelihood.gradient(w.data(), rows.data(), rows.size(), nullptr);
    state.log_density = (value - energy) / plan.temperature - log_determinant;
  }
};
