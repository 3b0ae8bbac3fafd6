// Isokinetic Langevin steps. mcmc/samplers/isokinetic.py has the equations, and repeats these in torch.

struct IsokineticPlan {
  int64_t steps;
  const float* factors;  // of the step size, one per step
  float decay, temperature, largest_error;
  int64_t num_rotations;
  const Rotation* rotations;
};

class Isokinetic {
 public:
  Isokinetic(const Model& model, const IsokineticPlan& plan, float* z, float* u, const float* scale,
             const float* vectors)
      : joint(model), basis(plan.rotations, plan.num_rotations, vectors), size(model.size),
        temperature(plan.temperature), z(z), u(u), scale(scale),
        rows(model.data->rows), force(size), earlier_force(size), earlier_z(size), earlier_u(size) {
    std::iota(rows.begin(), rows.end(), 0);
    evaluate();
  }

  double log_likelihood, potential;

  void refresh(float decay, Normals& normals) {
    const float spread = std::sqrt((1 - decay * decay) / size);
    Vec squares{};
    each_vector(size, [&] VECTOR(
      const Vec v = first_lanes(decay * load(u + at, count) + spread * normals.next(), count);
      store(u + at, v, count);
      squares += v * v));
    const float shrink = 1 / std::sqrt(sum(squares));
    each_vector(size, [&] VECTOR(store(u + at, shrink * load(u + at, count), count)));
  }

  // Returns the energy error. A step with a larger one than allowed is undone and turned round.
  float step(float h, float largest_error) {
    const double earlier[] = {log_likelihood, potential};
    std::copy_n(z, size, earlier_z.data());
    std::copy_n(u, size, earlier_u.data());
    double error = kick(h / 2) - potential;
    force.swap(earlier_force);
    float* move = force.data();  // It is free until the next gradient.
    each_vector(size, [&] VECTOR(store(move + at, h * load(scale + at, count) * load(u + at, count), count)));
    basis.rotate(move, true);
    each_vector(size, [&] VECTOR(add(z + at, load(move + at, count), count)));
    evaluate();
    error += kick(h / 2) + potential;
    if (std::abs(error) < largest_error) return error;
    force.swap(earlier_force);
    for (int64_t i = 0; i < size; ++i) z[i] = earlier_z[i], u[i] = -earlier_u[i];
    log_likelihood = earlier[0], potential = earlier[1];
    return largest_error;
  }

  void add_squared_force(float* sums) const {
    each_vector(size, [&] VECTOR(const Vec f = load(force.data() + at, count); add(sums + at, f * f, count)));
  }

 private:
  Joint joint;
  Eigenbasis basis;
  const int64_t size;
  const float temperature;
  float *const z, *const u;
  const float* const scale;
  std::vector<int64_t> rows;
  std::vector<float> force, earlier_force, earlier_z, earlier_u;

  void evaluate() {
    float* f = force.data();
    const double log_prior = joint.prior(z, f);
    log_likelihood = joint.add_likelihood(z, rows.data(), rows.size(), 1, f);
    potential = -(log_likelihood + log_prior) / temperature;
    basis.rotate(f, false);
    each_vector(size, [&] VECTOR(store(f + at, load(f + at, count) * load(scale + at, count) / temperature, count)));
  }

  // Returns the change of the kinetic energy.
  double kick(double h) {
    const float* f = force.data();
    Vec squares{}, along{};
    each_vector(size, [&] VECTOR(
      const Vec each = load(f + at, count);
      squares += each * each;
      along += each * load(u + at, count)));
    const double length = std::sqrt(double(sum(squares))) + 1e-30, cosine = sum(along) / length;
    const double delta = h * length / (size - 1), zeta = std::exp(-delta);
    const double norm = 1 + cosine + (1 - cosine) * zeta * zeta;
    const float of_force = (1 - zeta) * (1 + zeta + cosine * (1 - zeta)) / (norm * length);
    const float of_u = 2 * zeta / norm;
    each_vector(size, [&] VECTOR(store(u + at, of_u * load(u + at, count) + of_force * load(f + at, count), count)));
    return (size - 1) * (delta + std::log(norm / 2));
  }
};
