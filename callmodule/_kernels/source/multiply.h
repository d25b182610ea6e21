// The innermost loop of products, convolutions and attention: some rows times some panels of weights.
//
// A sum is taken in the order of its terms, in blocks. So its bits do not depend on the rows and columns beside it, or
// on the instruction set.
#pragma once

#include "program.h"

constexpr Index kBlockDepth = 768;  // The most.

struct Panels {
  const float* data;
  Index pitch;          // From one panel to the next.
  Index step = kPanel;  // From one depth to the next. Only the depthwise kernel takes any other.

  // From this depth and this column on. The column starts a vector.
  Panels from(Index depth, Index column) const {
    return {data + column / kPanel * pitch + column % kPanel + depth * step, pitch, step};
  }
};

// Calls `body<T>()` with the type of a panel's elements.
template <class Body>
INLINE void with_type(xla::DataType type, Body body) {
  if (type == xla::kBF16) return body.template operator()<Bfloat16>();
  if (type == xla::kF16) return body.template operator()<_Float16>();
  type == xla::kS8 ? body.template operator()<int8_t>() : body.template operator()<float>();
}

// For int8, `scales + at` has the zero points of these columns, and their scales are a panel's width further on.
template <class T>
INLINE Vector weight(const T* from, const float* scales, Index at) {
  return sizeof(T) > 1 ? widened(from) : (widened(from) - load(scales + at)) * load(scales + at + kPanel);
}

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

// So few rows only wait for memory, which comes fastest if they ask for it just so many bytes ahead.
constexpr Index kStreamRows = 2, kStreamAhead = 1152;

// Some rows times some columns, over one block of the depth.
struct Strip {
  const Segment *segments, *end;
  Panels panels;
  Index columns;
  Prefetch prefetch;
  Tile* sums;  // One for each tile, unless the block is both the first and the last.
  bool is_first;
  // In the last block, each tile goes through this machine, which has the rows selected, and then to `result`.
  Machine* machine = nullptr;
  Index column = 0;
  float* result = nullptr;
  Index pitch = 0;
  Panels scales = {};  // If the panels hold int8.
};

// For the tiles from `column` to `end`, which have W vectors each. The panels hold elements of type T.
template <int R, int W, class T>
OUTLINED void multiply_tiles(const Strip& strip, Index column, Index end) {
  constexpr int kUnrolled = 4, kFetched = R == kRows ? 4
                                          : R > 3    ? 2
                                                     : 1;  // Terms for each turn, and for each prefetch.
  for (; column < end; column += kWidth) {
    const Index panel_pitch = strip.panels.pitch, scales_pitch = strip.scales.pitch;
    const T* const first = reinterpret_cast<const T*>(strip.panels.data) + column / kPanel * panel_pitch;
    const float* const scales = sizeof(T) > 1 ? nullptr : strip.scales.from(0, column).data;
    const Index ahead_pitch = strip.prefetch.pitch, ahead_step = strip.prefetch.step;
    const char* ahead = strip.prefetch.data + column / kPanel * ahead_pitch;
    const int columns = least(kWidth, end - column);
    if (strip.machine) {
      strip.machine->select_columns(strip.column + column, columns);
      strip.machine->prefetch_residual(R);
      prefetch_tile<true>(strip.result + column + R * strip.pitch, strip.pitch);
    }
    Vector x[R][W];
    EACH_VECTOR x[r][v] = 0;
    for (const Segment* segment = strip.segments; segment != strip.end; segment++) {
      const T* weights = first + segment->start * kPanel;
      const Index length = segment->length;
      const float* rows[R];
      UNROLLED for (int r = 0; r < R; r++) rows[r] = segment->rows[r] + length;
      auto take = [&](Index k, bool fetches) INLINED {
        Vector w[W];
        UNROLLED for (int v = 0; v < W; v++) {
          const int panel = v * kLanes / kPanel, lane = v * kLanes % kPanel;
          w[v] = weight(weights + panel * panel_pitch + lane, scales, panel * scales_pitch + lane);
          if (fetches && !lane) __builtin_prefetch(ahead + panel * ahead_pitch, 0, 2);
        }
        UNROLLED for (int r = 0; r < R; r++) {
          Vector value = rows[r][k];
          UNROLLED for (int v = 0; v < W; v++) accumulate(x[r][v], value, w[v]);
        }
        weights += kPanel;
      };
      Index k = -length;
      ROLLED for (; k % kUnrolled; k++, ahead += ahead_step) take(k, false);
      ROLLED [[clang::code_align(64)]] for (; k; k += kUnrolled) {
        UNROLLED for (int at = 0; at < kUnrolled; at++) {
          take(k + at, at % kFetched == 0);
          if (at % kFetched == 0) ahead += kFetched * ahead_step;
        }
      }
    }
    Tile& sums = strip.sums[strip.is_first && strip.machine ? 0 : column / kWidth];
    if (!strip.is_first) EACH_VECTOR x[r][v] += load(sums.values[r] + v * kLanes);
    // Only the commonest tiles get their own copy of the machine's code.
    if (sizeof(T) >= (kLanes == 8 ? 2 : 4) && R >= kRows - 1 && W == kVectors && strip.machine && columns == kWidth) {
      strip.machine->compute(x);
      float* const result = strip.result + column;
      const Index pitch = strip.pitch;
      EACH_VECTOR store(result + r * pitch + v * kLanes, x[r][v]);
    } else {
      EACH_VECTOR store(sums.values[r] + v * kLanes, x[r][v]);
      if (strip.machine) strip.machine->template run<R, W>(sums, columns, strip.result + column, strip.pitch);
    }
  }
}

template <class T = float>
INLINE void multiply(int rows, const Strip& strip) {
  with_constant<kRows>(rows, [&]<int R>() INLINED {
    Index whole = (strip.columns + kLanes - 1) / kWidth * kWidth, rest = divide_up(strip.columns - whole, kLanes);
    if (whole) multiply_tiles<R, kVectors, T>(strip, 0, least(whole, strip.columns));
    if (whole >= strip.columns) return;
    with_constant<kVectors - 1>(rest, [&]<int W>() INLINED { multiply_tiles<R, W, T>(strip, whole, strip.columns); });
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
      for (Index at = 0; at < room; at += kPanel) __builtin_prefetch(from + (k + 16) * depth_stride + at);
      for (Index at = 0; at < room; at += kLanes)
        store(place(k, at), load_first(from + k * depth_stride + at, columns - at));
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
          __builtin_prefetch(rows[r] + k + 2 * kLanes * column_stride);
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
