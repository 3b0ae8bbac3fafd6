// 2×2 max-pooling of images with the channels last. Torch notes each winner's place in eight bytes, and clears
// the whole gradient before it scatters. Here a place is one byte, and each value is written once.
#include <algorithm>
#include <cstdint>
#include <cstring>

struct Shape {
  int64_t rows, height, width, channels, item_bytes;
};

namespace {

// A bfloat16 is the upper half of a float.
template <typename Item>
inline float value(Item item) {
  const uint32_t bits = uint32_t(item) << (32 - 8 * sizeof item);
  float result;
  std::memcpy(&result, &bits, sizeof result);
  return result;
}

// Calls visit(offset of a window's first pixel, offset of its pooled pixel).
template <typename Visit>
void each_window(const Shape& s, Visit visit) {
  int64_t pooled = 0;
  for (int64_t row = 0; row < s.rows; ++row)
    for (int64_t i = 0; i + 1 < s.height; i += 2)
      for (int64_t j = 0; j + 1 < s.width; j += 2, pooled += s.channels)
        visit(((row * s.height + i) * s.width + j) * s.channels, pooled);
}

// As in torch, a tie goes to the first pixel, and NaN wins.
template <typename Item>
void pool_window(const Item* __restrict upper, const Item* __restrict lower, Item* __restrict y,
                 uint8_t* __restrict places, int64_t channels) {
  for (int64_t c = 0; c < channels; ++c) {
    Item best = upper[c];
    uint8_t place = 0;
    const auto offer = [&](Item item, uint8_t at) {
      const bool wins = (value(item) > value(best)) | (value(item) != value(item));
      best = wins ? item : best, place = wins ? at : place;
    };
    offer(upper[channels + c], 1), offer(lower[c], 2), offer(lower[channels + c], 3);
    y[c] = best, places[c] = place;
  }
}

template <typename Item>
void unpool_pixel(const Item* __restrict dy, const uint8_t* __restrict places, uint8_t at, Item* __restrict dx,
                  int64_t channels) {
  for (int64_t c = 0; c < channels; ++c) dx[c] = dy[c] & -Item(places[c] == at);
}

template <typename Item>
void pool_all(const Shape s, const Item* x, Item* y, uint8_t* places) {
  each_window(s, [&](int64_t first, int64_t pooled) {
    pool_window(x + first, x + first + s.width * s.channels, y + pooled, places + pooled, s.channels);
  });
}

template <typename Item>
void unpool_all(const Shape s, const Item* dy, const uint8_t* places, Item* dx) {
  // An odd side leaves pixels outside every window.
  if (s.height % 2 || s.width % 2) std::fill_n(dx, s.rows * s.height * s.width * s.channels, Item(0));
  each_window(s, [&](int64_t first, int64_t pooled) {
    for (uint8_t at = 0; at < 4; ++at)
      unpool_pixel(dy + pooled, places + pooled, at, dx + first + (at / 2 * s.width + at % 2) * s.channels, s.channels);
  });
}

}  // namespace

extern "C" void pool(const Shape* s, const void* x, void* y, uint8_t* places) {
  if (s->item_bytes == 2) pool_all(*s, static_cast<const uint16_t*>(x), static_cast<uint16_t*>(y), places);
  else pool_all(*s, static_cast<const uint32_t*>(x), static_cast<uint32_t*>(y), places);
}

extern "C" void unpool(const Shape* s, const void* dy, const uint8_t* places, void* dx) {
  if (s->item_bytes == 2) unpool_all(*s, static_cast<const uint16_t*>(dy), places, static_cast<uint16_t*>(dx));
  else unpool_all(*s, static_cast<const uint32_t*>(dy), places, static_cast<uint32_t*>(dx));
}
