// Windows whose channels stay in their lanes: pooling, depthwise convolutions, and convolutions with small groups.
#pragma once

#include "product.h"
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
    Index offset, depth;  // In the image, for the tile's first row; and in the weights.
    unsigned rows;        // A bit for each row of the tile that it meets.
  };

  struct Taps {
    const Tap *lines, *columns, *end;
    Index pitch;  // In the image, between the tile's rows.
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
    Panels<float> panels{};
    if (Kind > 0) {
      const Operand& own = weights_->operand;
      panels = weights_->has_panels ? Panels<float>{own.at(space_, 0), own.row} : Panels<float>{own.at(space_, 0), kPanel, own.row};
    }
    for (Index tile = part.tile; tile < part.tile_end;) {
      Index line = tile / windows_.tiles_in_line, first_tile = line * windows_.tiles_in_line;
      const float* image = windows_.operand.at(space_, 0) + line / down.steps * windows_.operand.row;
      Tap* columns = lines;
      for (Index tap = 0, y = line % down.steps; tap < down.window; tap++) {
        if (Index at = down.source(y, tap); at >= 0) *columns++ = {at * down.pitch, tap * across.window * Kind, 0};
      }
      for (; tile < least(part.tile_end, first_tile + windows_.tiles_in_line); tile++) {
        Rows rows = windows_.tile_in_line(tile - first_tile);
        Index pitch = across.stride * across.pitch;
        Taps taps{lines, columns, find_columns(rows, Kind, pitch, columns), pitch};
        rows.first += line * across.steps;
        float* to = result_.at(space_, 0) + rows.first * result_.row;
        for (Index column = part.column; column < part.column_end && rows.count; column += kWidth) {
          Tile sums;
          int count = least(kWidth, part.column_end - column), whole = count / kLanes * kLanes;
          if (whole) {
            with_constant<kVectors>(whole / kLanes, [&]<int W>() INLINED {
              combine<Kind, W, false>(taps, image + column, panels.from(0, column), kLanes, sums.values[0]);
            });
          }
          if (whole < count) {
            combine<Kind, 1, true>(taps, image + column + whole, panels.from(0, column + whole), count - whole,
                                   sums.values[0] + whole);
          }
          machine.run(sums, rows, column, count, to + column, result_.row * rows.step);
        }
      }
    }
  }

  INLINE Tap* find_columns(const Rows& rows, int kind, Index pitch, Tap* to) const {
    const Sweep& across = windows_.across;
    Index last = rows.first + (rows.count - 1) * rows.step;
    for (Index tap = 0; tap < across.window; tap++) {
      Index first = across.source(rows.first, tap);
      *to = {first * across.pitch, tap * kind, (1u << rows.count) - 1};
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

  template <int Kind, int W, bool IsRagged>
  static OUTLINED void combine(const Taps& taps, const float* image, const Panels<float>& panels, int lanes, float* to) {
    constexpr int R = kRows, kGroup = Kind > 0 ? Kind : 1, kUnrolled = kGroup < kLanes ? kGroup : 1;
    Vector x[R][W];
    EACH_VECTOR x[r][v] = Kind == kLargestOf ? -kInfinity : 0;
    for (const Tap* line = taps.lines; line != taps.columns; line++) {
      for (const Tap* tap = taps.columns; tap != taps.end; tap++) {
        _Pragma("clang loop unroll_count(kUnrolled)") for (int which = 0; which < kGroup; which++) {
          Vector w[W];
          UNROLLED for (int v = 0; v < W * (Kind > 0); v++) {
            const float* from = panels.from(line->depth + tap->depth + which, v * kLanes).data;
            w[v] = IsRagged ? load_first(from, lanes) : load(from);
          }
          UNROLLED for (int r = 0; r < R; r++) {
            if (!(tap->rows >> r & 1)) continue;
            const float* pixel = image + (line->offset + tap->offset + r * taps.pitch);
            UNROLLED for (int v = 0; v < W; v++) {
              Vector value = member<kGroup, IsRagged>(pixel, v, which, lanes);
              if (Kind == kLargestOf) x[r][v] = maximum(x[r][v], value);
              if (Kind == kSumOf) x[r][v] += value;
              if (Kind > 0) x[r][v] = multiply_add(value, w[v], x[r][v]);
            }
          }
        }
      }
    }
    EACH_VECTOR store(to + r * kWidth + v * kLanes, x[r][v]);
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
  if (call.require(space.batches == 1, "there may be no batch axes")) Channelwise(call, group, windows, &weights, program, result);
}

// Operands: the images, and the program's inputs.
inline void pooling(Call& call) {
  Space space = call.space();
  int kind = call.number("largest", 0) ? kLargestOf : kSumOf;
  Windows windows(call, space, space.columns);
  Program program(call, space);
  Operand result = call.result(space, space.columns);
  if (call.require(space.batches == 1, "there may be no batch axes")) Channelwise(call, kind, windows, nullptr, program, result);
}
