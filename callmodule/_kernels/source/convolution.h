// A convolution as a product whose rows are windows, read where they lie. Groups are a batch axis.
#pragma once

#include "product.h"
#include "windows.h"

class WindowRows {
 public:
  WindowRows(const Windows& windows, Index rows, Index channels)
      : operand(windows.operand), windows_(windows), even_(rows), channels_(channels) {
    const Sweep& across = windows.across;
    tiles = windows.phases == 1 ? even_.count : rows / across.steps * windows.tiles_in_line;
    has_runs_ = across.dilation == 1 && across.spread == 1 && across.pitch == channels;
  }

  const Operand& operand;
  Index tiles;

  Rows rows(Index tile) const {
    if (windows_.phases == 1) return even_[tile];
    Rows found = windows_.tile_in_line(tile % windows_.tiles_in_line);
    found.first += tile / windows_.tiles_in_line * windows_.across.steps;
    return found;
  }

  Index most_segments() const { return least(windows_.taps, kBlockDepth / channels_ + 2); }

  // Padding is read from a row of zeros. A tap that finds only padding has no segment.
  Segment* segments(const float* images, const Rows& rows, Index start, Index depth, Segment* to) const {
    const Sweep &down = windows_.down, &across = windows_.across;
    const float* image[kRows];
    Index y[kRows], x[kRows], line = rows.first / across.steps;
    y[0] = line % down.steps, x[0] = rows.first % across.steps, image[0] = images + line / down.steps * operand.row;
    Index last = x[0] + (rows.count - 1) * rows.step;
    bool is_one_line = last < across.steps;
    // Away from the sides, all the taps of a window's line are one run in memory.
    bool is_inside = has_runs_ && across.is_inside(x[0]) && (!is_one_line || across.is_inside(last));
    for (int r = 1; r < rows.count && !(is_one_line && is_inside); r++) {
      x[r] = x[r - 1] + rows.step, y[r] = y[r - 1], image[r] = image[r - 1];
      if (x[r] == across.steps) x[r] = 0, y[r]++;
      if (y[r] == down.steps) y[r] = 0, image[r] += operand.row;
      is_inside &= across.is_inside(x[r]);
    }
    Index runs = is_inside ? 1 : across.window, length = is_inside ? across.window * channels_ : channels_;
    Index run = start ? start / length : 0, skipped = start - run * length;
    Index tap_y = run ? run / runs : 0, tap_x = run - tap_y * runs;
    for (Index done = 0; done < depth; skipped = 0) {
      to->start = done, to->length = least(length - skipped, depth - done);
      done += to->length;
      bool finds_any = false;
      if (is_one_line && is_inside) {
        Index at_y = down.source(y[0], tap_y), at_x = x[0] * across.stride - across.padding;
        const float* first = image[0] + at_y * down.pitch + at_x * across.pitch + skipped;
        UNROLLED for (int r = 0; r < kRows; r++) to->rows[r] = first + r * across.stride * across.pitch;
        finds_any = at_y >= 0;
      } else {
        for (int r = 0; r < rows.count; r++) {
          Index at_y = down.source(y[r], tap_y), at_x = across.source(x[r], tap_x);
          bool finds = (at_y | at_x) >= 0;
          to->rows[r] = finds ? image[r] + at_y * down.pitch + at_x * across.pitch + skipped : kZeros;
          finds_any |= finds;
        }
      }
      to += finds_any;
      if (++tap_x == runs) tap_x = 0, tap_y++;
    }
    return to;
  }

 private:
  static constexpr float kZeros[kBlockDepth] = {};

  const Windows& windows_;
  EvenTiles even_;
  Index channels_;
  bool has_runs_;
};

// Operands: the images, the weights as a matrix of [taps * channels, columns], and the program's inputs.
// Where there is padding, the weights must be finite.
inline void convolution(Call& call) {
  Space space = call.space();
  Index channels = call.number("channels", 1);
  Windows windows(call, space, channels);
  Weights weights(call, space, call.times(windows.taps, channels));
  if (!call.problem) multiply_by(weights, WindowRows(windows, space.rows, channels), call, space);
}
