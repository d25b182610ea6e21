// Windows whose channels stay in their lanes: pooling, depthwise convolutions, and convolutions with small groups.
#pragma once

#include "threads.h"
#include "weights.h"
#include "windows.h"

constexpr int kLargestOf = -1, kSumOf = 0;  // A positive kind is the size of a convolution's groups.

class Channelwise {
 public:
  Channelwise(Call& call, int kind, const Windows& windows, const Weights* weights, const Program& program,
              const Operand& result)
      : windows_(windows), weights_(weights), result_(result), space_(program.space) {
    double vectors = double(space_.batches) * space_.rows * divide_up(space_.columns, kLanes);
    Team team(call, vectors * (windows.taps * most(kind, 1) * 0.7 + program.cycles));
    Index tiles = space_.rows / windows.across.steps * windows.tiles_in_line;
    Index down = least(tiles, 2 * team.wanted_tasks()), blocks = divide_up(space_.columns, kWidth);
    Index across = least(blocks, divide_up(team.wanted_tasks(), down));
    Index scratch = (windows.down.window + windows.across.window) * sizeof(Tap);
    team.run(down * across, scratch, [&](Worker& worker, Index task) {
      Machine machine(program);
      machine.select_batch(0);
      do {
        Index y = task / across, x = task % across;
        Part part{tiles * y / down, tiles * (y + 1) / down, blocks * x / across * kWidth,
                  least(blocks * (x + 1) / across * kWidth, space_.columns)};
        with_kind(kind, [&]<int Kind>() { run<Kind>(part, reinterpret_cast<Tap*>(worker.scratch), machine); });
      } while (worker.take(task));
    });
  }

 private:
  struct Part {
    Index tile, tile_end, column, column_end;
  };

  // One of a window's lines, or one of its columns, that meets the image.
  struct Tap {
    Index offset, weights;  // In the image, for the tile's first row; and in a panel.
    unsigned rows;          // A bit for each row of the tile that it meets.
  };

  struct Taps {
    const Tap *lines, *columns, *end;
    Index pitch;  // In the image, between the tile's rows.
  };

  // The rows of one tile, with all their channels.
  struct Line {
    Taps taps;
    const float* image;
    Panels panels;
    Machine& machine;
    float* result;
    Index pitch;
  };

  template <class Body>
  static void with_kind(int kind, Body body) {
    if (kind == kLargestOf) return body.template operator()<kLargestOf>();
    if (kind == kSumOf) return body.template operator()<kSumOf>();
    with_constant<5>(__builtin_ctz(kind) + 1, [&]<int N>() { body.template operator()<(1 << (N - 1))>(); });
  }

  template <int Kind>
  OUTLINED void run(const Part& part, Tap* lines, Machine& machine) const {
    const Sweep &down = windows_.down, &across = windows_.across;
    Panels panels{};
    if (Kind > 0) {
      const Operand& own = weights_->operand;
      panels = weights_->has_panels() ? Panels{own.at(space_, 0), own.row} : Panels{own.at(space_, 0), kPanel, own.row};
    }
    for (Index tile = part.tile; tile < part.tile_end;) {
      Index line = tile / windows_.tiles_in_line, first_tile = line * windows_.tiles_in_line;
      const float* image = windows_.operand.at(space_, 0) + line / down.steps * windows_.operand.row;
      Tap* columns = lines;
      for (Index tap = 0, y = line % down.steps; tap < down.window; tap++) {
        if (Index at = down.source(y, tap); at >= 0)
          *columns++ = {at * down.pitch, tap * across.window * Kind * panels.step, 0};
      }
      for (; tile < least(part.tile_end, first_tile + windows_.tiles_in_line); tile++) {
        Rows rows = windows_.tile_in_line(tile - first_tile);
        Index pitch = across.stride * across.pitch;
        Taps taps{lines, columns, find_columns(rows, Kind * panels.step, pitch, columns), pitch};
        rows.first += line * across.steps;
        float* to = result_.at(space_, 0) + rows.first * result_.row;
        if (!rows.count) continue;
        machine.select_rows(rows);
        Line strip{taps, image, panels, machine, to, result_.row * rows.step};
        Index whole = part.column + (part.column_end - part.column) / kWidth * kWidth;
        with_constant<kRows>(rows.count, [&]<int R>() INLINED { combine_tiles<Kind, R>(strip, part.column, whole); });
        if (whole < part.column_end) combine_rest<Kind>(strip, whole, part.column_end - whole);
      }
    }
  }

  template <int Kind, int R>
  static OUTLINED void combine_tiles(const Line& line, Index column, Index end) {
    constexpr int W = kVectors;
    for (; column < end; column += kWidth) {
      line.machine.select_columns(column, kWidth);
      Vector x[R][W];
      combine<Kind, false>(x, line, column, kLanes);
      if constexpr (Kind == 1 &&
                    R >= kRows - 2) {  // Only the commonest tiles get their own copy of the machine's code.
        line.machine.compute(x);
        float* const result = line.result + column;
        const Index pitch = line.pitch;
        EACH_VECTOR store(result + r * pitch + v * kLanes, x[r][v]);
      } else {
        Tile sums;
        EACH_VECTOR store(sums.values[r] + v * kLanes, x[r][v]);
        line.machine.template run<R, W>(sums, kWidth, line.result + column, line.pitch);
      }
    }
  }

  // Less than a tile's width, vector by vector.
  template <int Kind>
  static OUTLINED void combine_rest(const Line& line, Index column, int columns) {
    Tile sums;
    for (int at = 0; at < columns; at += kLanes) {
      Vector x[kRows][1];
      combine<Kind, true>(x, line, column + at, columns - at);
      UNROLLED for (int r = 0; r < kRows; r++) store(sums.values[r] + at, x[r][0]);
    }
    line.machine.select_columns(column, columns);
    line.machine.run(sums, columns, line.result + column, line.pitch);
  }

  INLINE Tap* find_columns(const Rows& rows, Index weights, Index pitch, Tap* to) const {
    const Sweep& across = windows_.across;
    Index last = rows.first + (rows.count - 1) * rows.step;
    for (Index tap = 0; tap < across.window; tap++) {
      Index first = across.source(rows.first, tap);
      *to = {first * across.pitch, tap * weights, (1u << rows.count) - 1};
      if (first < 0 || across.source(last, tap) < 0) {
        to->rows = 0;
        for (int r = 0; r < rows.count; r++) {
          Index at = across.source(rows.first + r * rows.step, tap);
          if (at >= 0) to->rows |= 1 << r, to->offset = at * across.pitch - r * pitch;
        }
      }
      to += to->rows != 0;
    }
    return to;
  }

  // For each lane, this member of its group.
  template <int Group, bool IsRagged>
  static INLINE Vector member(const float* pixel, int vector, int which, int lanes) {
    if constexpr (Group >= kLanes) {
      return Vector(pixel[vector * kLanes / Group * Group + which]);
    } else {
      Vector all = IsRagged ? load_first(pixel, lanes) : load(pixel + vector * kLanes), chosen;
      UNROLLED for (int lane = 0; lane < kLanes; lane++) chosen[lane] = all[lane / Group * Group + which];
      return chosen;
    }
  }

  template <int Kind, bool IsRagged, int R, int W>
  static INLINE void combine(Vector (&x)[R][W], const Line& own, Index column, int lanes) {
    constexpr int kGroup = Kind > 0 ? Kind : 1, kUnrolled = kGroup < kLanes ? kGroup : 1;
    const Taps taps = own.taps;
    const Panels panels = own.panels.from(0, column);
    // A group may begin in an earlier vector.
    const float* image = own.image + (IsRagged ? column / kGroup * kGroup : column);
    Vector total[R][W] = {};  // A plain sum is taken line by line, which loses fewer digits over a whole image.
    EACH_VECTOR x[r][v] = Kind == kLargestOf ? -kInfinity : 0;
    for (const Tap* line = taps.lines; line != taps.columns; line++) {
      const float *pixels = image + line->offset, *weights = panels.data + line->weights;
      for (const Tap* tap = taps.columns; tap != taps.end; tap++) {
        auto take = [&](unsigned rows) INLINED {
          _Pragma("clang loop unroll_count(kUnrolled)") for (int which = 0; which < kGroup; which++) {
            Vector w[W];
            UNROLLED for (int v = 0; v < W * (Kind > 0); v++) {
              const float* from = weights + tap->weights + which * panels.step + v * kLanes / kPanel * panels.pitch +
                                  v * kLanes % kPanel;
              w[v] = IsRagged ? load_first(from, lanes) : load(from);
            }
            UNROLLED for (int r = 0; r < R; r++) {
              if (!(rows >> r & 1)) continue;
              UNROLLED for (int v = 0; v < W; v++) {
                Vector value = member<kGroup, IsRagged>(pixels + tap->offset + r * taps.pitch, v, which, lanes);
                if (Kind == kLargestOf) x[r][v] = maximum(x[r][v], value);
                if (Kind == kSumOf) x[r][v] += value;
                if (Kind > 0) x[r][v] = multiply_add(value, w[v], x[r][v]);
              }
            }
          }
        };
        constexpr unsigned kAll = (1 << R) - 1;
        Kind == 1 && !IsRagged && tap->rows == kAll ? take(kAll) : take(tap->rows);
      }
      if (Kind == kSumOf) EACH_VECTOR total[r][v] += x[r][v], x[r][v] = 0;
    }
    if (Kind == kSumOf) EACH_VECTOR x[r][v] = total[r][v];
  }

  const Windows& windows_;
  const Weights* weights_;
  const Operand& result_;
  const Space& space_;
};

// Operands: the images, the weights as a matrix of [taps * group, columns], and the program's inputs.
inline void depthwise(Call& call) {
  Space space = call.space();
  Index group = call.number("channels", 1);
  call.require(kPanel % group == 0 && space.columns % group == 0, "the groups do not fit in panels");
  Windows windows(call, space, space.columns);
  Weights weights(call, space, call.times(windows.taps, group));
  call.require_adjacent(weights.operand, space.columns);
  Program program(call, space);
  Operand result = call.result(space, space.columns);
  call.require(weights.operand.type == xla::kF32, "the weights have the wrong type");
  if (call.require(space.batches == 1, "there may be no batch axes"))
    Channelwise(call, group, windows, &weights, program, result);
}

// Operands: the images, and the program's inputs.
inline void pooling(Call& call) {
  Space space = call.space();
  int kind = call.number("largest", 0) ? kLargestOf : kSumOf;
  Windows windows(call, space, space.columns);
  Program program(call, space);
  Operand result = call.result(space, space.columns);
  if (call.require(space.batches == 1, "there may be no batch axes"))
    Channelwise(call, kind, windows, nullptr, program, result);
}
