// Matrix products, for sizes at which a BLAS call would cost more than its arithmetic.

// C += A B, or C = A B + bias. Rows of B are contiguous, and are read to the end of a vector.
struct Product {
  const float* a;
  int64_t a_row, a_column;  // strides
  const float* b;
  int64_t b_row;
  float* c;
  int64_t c_row;
  bool adds = true;             // Otherwise C's rows must be whole vectors.
  const float* bias = nullptr;  // one per row
};

constexpr int MOST_VECTORS = LANES == 16 ? 4 : 2;  // times six rows: what the registers hold
constexpr int64_t DEPTH = 112;                     // rows of B that stay in the first cache

template <int ROWS, int VECTORS>
static void multiply_block(const Product& p, int64_t depth, int64_t columns) {
  Vec total[ROWS][VECTORS];
  UNROLL for (int r = 0; r < ROWS; ++r)
    UNROLL for (int v = 0; v < VECTORS; ++v) total[r][v] = splat(p.bias ? p.bias[r] : 0);
  const float *a = p.a, *b = p.b;
  const int64_t a_row = p.a_row, a_column = p.a_column, b_row = p.b_row;
  for (int64_t k = 0; k < depth; ++k, a += a_column, b += b_row) {
    Vec right[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) right[v] = load(b + v * LANES);
    UNROLL for (int r = 0; r < ROWS; ++r)
      UNROLL for (int v = 0; v < VECTORS; ++v) total[r][v] += a[r * a_row] * right[v];
  }
  float* c = p.c;
  const int64_t c_row = p.c_row, last = columns - (VECTORS - 1) * LANES;
  if (!p.adds) {
    UNROLL for (int r = 0; r < ROWS; ++r)
      UNROLL for (int v = 0; v < VECTORS; ++v) store(c + r * c_row + v * LANES, total[r][v]);
    return;
  }
  Vec tails[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) {
    UNROLL for (int v = 0; v < VECTORS; ++v) {
      float* at = c + r * c_row + v * LANES;
      if (v < VECTORS - 1 || last == LANES) store(at, load(at) + total[r][v]);
    }
    tails[r] = total[r][VECTORS - 1];
  }
  if (last < LANES)
    for (int r = 0; r < ROWS; ++r)
      for (int i = 0; i < last; ++i) c[r * c_row + (VECTORS - 1) * LANES + i] += tails[r][i];
}

template <int VECTORS = MOST_VECTORS>
static void multiply_panel(Product p, int64_t rows, int64_t depth, int64_t columns) {
  if constexpr (VECTORS > 1)
    if (whole_vectors(columns) < VECTORS) return multiply_panel<VECTORS - 1>(p, rows, depth, columns);
  while (rows) {
    int done = rows >= 6 && rows != 8 ? 6 : rows >= 4 ? 4 : rows >= 2 ? 2 : 1;
    if (done == 6) multiply_block<6, VECTORS>(p, depth, columns);
    else if (done == 4) multiply_block<4, VECTORS>(p, depth, columns);
    else if (done == 2) multiply_block<2, VECTORS>(p, depth, columns);
    else multiply_block<1, VECTORS>(p, depth, columns);
    p.a += done * p.a_row, p.c += done * p.c_row, rows -= done;
    if (p.bias) p.bias += done;
  }
}

static void multiply(const Product& p, int64_t rows, int64_t depth, int64_t columns) {
  const int64_t width = MOST_VECTORS * LANES, passes = (depth + DEPTH - 1) / DEPTH;
  const int64_t stretch = (depth + passes - 1) / passes;
  for (int64_t k = 0; k < depth; k += stretch)
    for (int64_t j = 0; j < columns; j += width) {
      Product part = p;
      part.a += k * p.a_column, part.b += k * p.b_row + j, part.c += j;
      if (k) part.adds = true, part.bias = nullptr;
      multiply_panel(part, rows, std::min(stretch, depth - k), std::min(width, columns - j));
    }
}

// C += A B', where rows of A and B hold `vectors` whole vectors, `stride` floats apart. A block is
// ROWS rows of A against COLUMNS of B. Rows past the end of B are read, then dropped.
template <int ROWS = LANES / 4>
static void multiply_rows(const float* a, int64_t a_rows, const float* b, int64_t b_rows,
                          int64_t stride, int64_t vectors, float* c) {
  constexpr int COLUMNS = LANES / ROWS;
  for (; a_rows >= ROWS; a_rows -= ROWS, a += ROWS * stride, c += ROWS * b_rows)
    for (int64_t j = 0; j < b_rows; j += COLUMNS) {
      Vec total[LANES];
      const float* right = b + j * stride;
      UNROLL for (int k = 0; k < LANES; ++k)
        total[k] = load(a + k / COLUMNS * stride) * load(right + k % COLUMNS * stride);
      for (int64_t v = LANES; v < vectors * LANES; v += LANES)
        UNROLL for (int k = 0; k < LANES; ++k)
          total[k] += load(a + k / COLUMNS * stride + v) * load(right + k % COLUMNS * stride + v);
      float sums[LANES];
      store(sums, sum_each(total));
      UNROLL for (int r = 0; r < ROWS; ++r) {
        float* __restrict at = c + r * b_rows + j;
        if (j + COLUMNS <= b_rows) UNROLL for (int s = 0; s < COLUMNS; ++s) at[s] += sums[r * COLUMNS + s];
        else for (int s = 0; j + s < b_rows; ++s) at[s] += sums[r * COLUMNS + s];
      }
    }
  if constexpr (ROWS > 1)
    if (a_rows) multiply_rows<ROWS / 2>(a, a_rows, b, b_rows, stride, vectors, c);
}
