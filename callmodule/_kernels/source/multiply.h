// The innermost loop of products, convolutions and attention: some rows times some panels of weights.
//
// A sum is taken in the order of its terms, in blocks of kBlockDepth. So its bits do not depend on the rows and columns
// beside it, on zeros after it, or on the instruction set.
#pragma once

#include "program.h"

constexpr int kPanel = 16;  // Columns. A matrix is stored as [columns / 16, depth, 16].
constexpr Index kBlockDepth = 512;
static_assert(kWidth % kPanel == 0 && kPanel % kLanes == 0);

struct Bfloat16 {
  uint16_t bits;
};

INLINE Vector widened(const float* from) { return load(from); }
INLINE Vector widened(const int8_t* from) { return __builtin_convertvector(load<Lanes<int8_t, kLanes>>(from), Vector); }
INLINE Vector widened(const Bfloat16* from) {
  return Vector(__builtin_convertvector(load<Lanes<uint16_t, kLanes>>(from), Lanes<uint32_t, kLanes>) << 16);
}

template <class T>
struct Panels {
  const T* data;
  Index pitch;          // From one panel to the next.
  Index step = kPanel;  // From one depth to the next.

  // From this depth and this column on. The column starts a vector.
  Panels from(Index depth, Index column) const {
    return {data + column / kPanel * pitch + column % kPanel + depth * step, pitch, step};
  }
};

// A stretch of the depth over which each row's values are adjacent.
struct Segment {
  const float* rows[kRows];
  Index start, length;
};

// Memory to ask for while the sums are taken: `step` bytes further on for each term, in each panel.
struct Prefetch {
  const char* data = nullptr;
  Index pitch = 0, step = 0;
};

// Sets `sums` to the products, or adds the products to it.
template <int R, int W, class T>
OUTLINED void multiply(const Segment* segment, const Segment* end, const Panels<T>& panels, const Prefetch& prefetch,
                       Tile& sums, bool adds) {
  Vector x[R][W];
  EACH_VECTOR x[r][v] = 0;
  const char* ahead = prefetch.data;
  for (; segment != end; segment++) {
    const T* weights = panels.data + segment->start * panels.step;
    const float* rows[R];
    UNROLLED for (int r = 0; r < R; r++) rows[r] = segment->rows[r];
    _Pragma("clang loop unroll_count(4)") for (Index k = 0; k < segment->length; k++) {
      Vector w[W];
      UNROLLED for (int v = 0; v < W; v++) {
        w[v] = widened(weights + v * kLanes / kPanel * panels.pitch + v * kLanes % kPanel);
        if (v * kLanes % kPanel == 0) __builtin_prefetch(ahead + v * kLanes / kPanel * prefetch.pitch, 0, 2);
      }
      EACH_VECTOR x[r][v] = multiply_add(Vector(rows[r][k]), w[v], x[r][v]);
      weights += panels.step, ahead += prefetch.step;
    }
  }
  if (adds) EACH_VECTOR x[r][v] += load(sums.values[r] + v * kLanes);
  EACH_VECTOR store(sums.values[r] + v * kLanes, x[r][v]);
}

template <class T>
INLINE void multiply(int rows, int columns, const Segment* segment, const Segment* end, const Panels<T>& panels,
                     const Prefetch& prefetch, Tile& sums, bool adds) {
  with_constant<kRows>(rows, [&]<int R>() INLINED {
    with_constant<kVectors>(divide_up(columns, kLanes),
                            [&]<int W>() INLINED { multiply<R, W>(segment, end, panels, prefetch, sums, adds); });
  });
}

INLINE Segment segment_of(const float* matrix, Index pitch, const Rows& rows, Index length) {
  Segment segment{.length = length};
  UNROLLED for (int r = 0; r < kRows; r++) segment.rows[r] = matrix + (rows.first + least(r, rows.count - 1)) * pitch;
  return segment;
}

// Copies a matrix with any strides into panels that are `pitch` apart. Zeros fill the last one.
OUTLINED inline void pack(const float* from, Index depth, Index depth_stride, Index columns, Index column_stride,
                          float* to, Index pitch) {
  Index room = round_up(columns, kPanel), done = 0;
  auto place = [&](Index k, Index column) { return to + column / kPanel * pitch + k * kPanel + column % kPanel; };
  if (column_stride == 1) {
    for (Index k = 0; k < depth; k++) {
      for (Index at = 0; at < room; at += kLanes) store(place(k, at), load_first(from + k * depth_stride + at, columns - at));
    }
    return;
  }
  if (depth_stride == 1) {
    done = depth / kLanes * kLanes;
    for (Index column = 0; column < room; column += kLanes) {
      const float* rows[kLanes];
      UNROLLED for (int r = 0; r < kLanes; r++) rows[r] = from + least(column + r, columns - 1) * column_stride;
      Bits is_real = first_lanes(columns - column);
      for (Index k = 0; k < done; k += kLanes) {
        Vector square[kLanes];
        UNROLLED for (int r = 0; r < kLanes; r++) {
          square[r] = load(rows[r] + k);
          __builtin_prefetch(rows[r] + k + 2 * kLanes * column_stride, 0, 2);
        }
        transpose(square);
        UNROLLED for (int r = 0; r < kLanes; r++) store(place(k + r, column), Bits(square[r]) & is_real);
      }
    }
  }
  for (Index k = done; k < depth; k++) {
    for (Index at = 0; at < room; at++) *place(k, at) = at < columns ? from[k * depth_stride + at * column_stride] : 0;
  }
}
