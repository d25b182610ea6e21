// How a window moves over images whose channels are adjacent. A Space's rows are the result's pixels.
#pragma once

#include "program.h"

struct Sweep {
  Index size, pitch;                              // Of the image, along this axis.
  Index steps, window, stride, dilation, spread;  // `spread` is how far apart the image's pixels are taken to be.
  Index padding;                                  // Before the image.

  // The pixel under one tap of one window, or -1 for padding or a gap.
  INLINE Index source(Index step, Index tap) const {
    Index at = step * stride + tap * dilation - padding;
    if (spread > 1) at = at % spread ? -1 : at / spread;
    return 0 <= at && at < size ? at : -1;
  }

  // Whether a whole window lies in an image that is not spread.
  INLINE bool is_inside(Index step) const {
    return step * stride >= padding && step * stride + (window - 1) * dilation - padding < size;
  }
};

struct Windows {
  Sweep down, across;
  Operand operand;  // Its rows are the images, and its columns their channels.
  Index taps;

  Windows(Call& call, const Space& space, Index channels) {
    Index beyond = read(call, "down", down) + read(call, "across", across),
          pixels = call.times(down.steps, across.steps);
    taps = call.times(down.window, across.window);
    call.require(space.rows % pixels == 0, "the rows are not whole images");
    operand = call.operand(space, space.rows / pixels, channels, beyond);
    call.require_adjacent(operand, channels);
    phases = least(across.spread, across.steps);
    tiles_in_phase = divide_up(divide_up(across.steps, phases), kRows);
    tiles_in_line = phases * tiles_in_phase;
    even_ = EvenTiles(across.steps);
  }

  // In a spread image, windows that are `spread` steps apart meet pixels at the same taps. They make a phase.
  Index phases, tiles_in_phase, tiles_in_line;

  // A tile that lies in one line of the result. Its count may be 0.
  INLINE Rows tile_in_line(Index at) const {
    if (phases == 1) return even_[at];
    Index first = at / tiles_in_phase + at % tiles_in_phase * kRows * phases;
    return {first, int(most(0, least(kRows, divide_up(across.steps - first, phases)))), phases};
  }

 private:
  EvenTiles even_{1};

  // Gives how far the last pixel is from the first.
  static Index read(Call& call, const char* name, Sweep& sweep) {
    Index numbers[8];
    call.read(name, numbers, 8, -kLargest);
    for (int at = 0; at < 7; at++) {
      if (!call.require(numbers[at] >= (at != 1), "a window has a size or a step that is too small")) numbers[at] = 1;
    }
    sweep = __builtin_bit_cast(Sweep, numbers);
    call.times(sweep.steps, sweep.stride), call.times(sweep.window, sweep.dilation);
    return call.times(sweep.size - 1, sweep.pitch);
  }
};
