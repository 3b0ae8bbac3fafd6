// The rotations of mcmc/adaptation/eigenbasis.py: L' M R and L M R', for M = [weight, bias].

struct Rotation {
  int64_t rows, columns, weight, bias;  // the last two are offsets, and -1 for none
};

class Eigenbasis {
 public:
  Eigenbasis(const Rotation* layers, int64_t count, const float* vectors) {
    int64_t largest = 0;
    for (const Rotation* layer = layers; layer < layers + count; ++layer) {
      const int64_t width = layer->columns + (layer->bias >= 0), pitch = whole_vectors(width) * LANES;
      Sides sides{*layer, width, pitch, vectors, std::vector<float>(2 * width * pitch)};
      const float* right = vectors + layer->rows * layer->rows;
      for (int64_t i = 0; i < width; ++i)
        for (int64_t j = 0; j < width; ++j)
          sides.right[i * pitch + j] = sides.right[(width + j) * pitch + i] = right[i * width + j];
      vectors = right + width * width;
      largest = std::max(largest, layer->rows * pitch);
      all.push_back(std::move(sides));
    }
    matrix.resize(largest), product.resize(largest);
  }

  void rotate(float* values, bool back) {
    for (const Sides& sides : all) {
      const auto [rows, columns, weight, bias] = sides.layer;
      const int64_t width = sides.width, pitch = sides.pitch;
      for (int64_t r = 0; r < rows; ++r) {
        copy(values + weight + r * columns, columns, &matrix[r * pitch]);
        if (bias >= 0) matrix[r * pitch + columns] = values[bias + r];
      }
      const float* right = sides.right.data() + back * width * pitch;
      multiply({matrix.data(), pitch, 1, right, pitch, product.data(), pitch, false}, rows, width, pitch);
      multiply({sides.left, back ? rows : 1, back ? 1 : rows, product.data(), pitch, matrix.data(), pitch, false},
               rows, rows, pitch);
      for (int64_t r = 0; r < rows; ++r) {
        copy(&matrix[r * pitch], columns, values + weight + r * columns);
        if (bias >= 0) values[bias + r] = matrix[r * pitch + columns];
      }
    }
  }

 private:
  struct Sides {
    Rotation layer;
    int64_t width, pitch;
    const float* left;
    std::vector<float> right;  // R, then R', with rows of whole vectors
  };
  std::vector<Sides> all;
  std::vector<float> matrix, product;

  static void copy(const float* from, int64_t size, float* to) {
    each_vector(size, [=] VECTOR(store(to + at, load(from + at, count), count)));
  }
};
