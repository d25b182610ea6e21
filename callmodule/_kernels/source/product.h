// Rows times a matrix, in blocks that stay in the cache, with a program applied to each finished tile.
#pragma once

#include "narrow_product.h"
#include "threads.h"
#include "weights.h"

// `Left` has `tiles`, each of which is `rows(tile)`. Its `segments` says where their values are.
template <class Left>
class Product {
 public:
  Product(Call& call, const Left& left, const Weights& weights, const Program& program, const Operand& result)
      : left_(left), weights_(weights), program_(program), result_(result), space_(program.space) {
    const xla::DataType type = weights.operand.type;
    // With AVX2, widening runs beside the multiply-adds: that of bfloat16 on any CPU, and that of float16 on AMD's.
    bool is_free = type == xla::kF32 || (kLanes == 8 && (type == xla::kBF16 || (type == xla::kF16 && kCpu.is_amd)));
    is_in_place_ = weights.has_panels() && (is_free || (left.tiles <= kFewTiles && weights.group == weights.depth));
    double vectors = double(space_.batches) * most(space_.rows, 4) * divide_up(space_.columns, kLanes);
    Team team(call, vectors * (weights.depth / 2.0 + program.cycles));
    plan(team.wanted_tasks());
    Index sums = weights.depth > block_depth_ ? task_tiles_ * task_columns_ / kWidth : 1;
    Index packed = is_in_place_ ? 0 : block_depth_ * task_columns_;
    team.run(tasks_, sums * sizeof(Tile) + packed * sizeof(float) + left.most_segments() * sizeof(Segment),
             [&](Worker& worker, Index task) {
               State state{Machine(program), reinterpret_cast<Tile*>(worker.scratch)};
               state.packed = reinterpret_cast<float*>(state.sums + sums);
               state.segments = reinterpret_cast<Segment*>(state.packed + packed);
               do run(task, state);
               while (worker.take(task));
             });
  }

 private:
  static constexpr Index kBlockWeights = 24 << 10;  // With the next block and a task's rows, they fit in the L2 cache.
  static constexpr Index kTaskTiles = 12, kSharedCacheWeights = 1 << 20;
  static constexpr Index kFewTiles = 3;  // For more, narrow weights are widened once, into a block of floats.

  struct State {
    Machine machine;
    Tile* sums;
    float* packed = nullptr;
    Segment* segments = nullptr;
    const char* packed_from = nullptr;
    Index packed_size = 0;
  };

  struct Task {
    Index batch, tile, tiles, column, columns;
  };

  void plan(Index wanted) {
    // Only an array that is not a weight can have its depth padded, which must not move the ends of its blocks.
    Index blocks = divide_up(weights_.depth, kBlockDepth);
    block_depth_ = weights_.has_panels() ? divide_up(weights_.depth, blocks) : least(weights_.depth, kBlockDepth);
    Index across = divide_up(space_.columns, kWidth), down = left_.tiles;
    across_ = divide_up(across, most(1, kBlockWeights / block_depth_ / kWidth));
    down_ = divide_up(down, is_in_place_ ? kTaskTiles : 4 * kTaskTiles);
    // Threads share out the weights or the rows, whichever is more to read. Rows then stay with one core between
    // kernels.
    double count = double(weights_.depth) * space_.columns;
    keeps_weights_ =
        !is_in_place_ || count > kSharedCacheWeights || count > double(space_.rows) * (weights_.depth + space_.columns);
    Index missing = divide_up(wanted, space_.batches * across_ * down_);
    if (!keeps_weights_) down_ = least(down, down_ * missing);
    across_ = least(across, across_ * divide_up(wanted, space_.batches * across_ * down_));
    down_ = least(down, down_ * divide_up(wanted, space_.batches * across_ * down_));
    task_columns_ = divide_up(across, across_) * kWidth, task_tiles_ = divide_up(down, down_);
    tasks_ = space_.batches * across_ * down_;
  }

  Task task_at(Index number) const {
    Index batch = number / (across_ * down_), at = number % (across_ * down_);
    Index x = keeps_weights_ ? at / down_ : at % across_, y = keeps_weights_ ? at % down_ : at / across_;
    Index tile = left_.tiles * y / down_, across = divide_up(space_.columns, kWidth);
    Index column = across * x / across_ * kWidth, end = least(across * (x + 1) / across_ * kWidth, space_.columns);
    return {batch, tile, left_.tiles * (y + 1) / down_ - tile, column, end - column};
  }

  Panels block(const Task& task, const char* from, Index start, Index depth, State& state) const {
    if (is_in_place_) return {reinterpret_cast<const float*>(from), weights_.operand.row};
    Index size = task.columns * (kBlockDepth + 1) + depth;
    if (from != state.packed_from || size != state.packed_size) {
      weights_.convert(from, weights_.scales_from(space_, task.batch, task.column), start, depth, task.columns,
                       state.packed);
    }
    state.packed_from = from, state.packed_size = size;
    return {state.packed, depth * kPanel};
  }

  void run(Index number, State& state) const {
    const Task task = task_at(number), after = task_at(least(number + 1, tasks_ - 1));
    const Index bytes = bytes_of(weights_.operand.type);
    const float* left = left_.operand.at(space_, task.batch);
    float* result = result_.at(space_, task.batch) + task.column;
    state.machine.select_batch(task.batch);
    for (Index start = 0; start < weights_.depth; start += block_depth_) {
      Index depth = least(block_depth_, weights_.depth - start);
      bool is_last = start + depth == weights_.depth;
      const char* from = weights_.address(space_, task.batch, start, task.column);
      const Panels panels = block(task, from, start, depth, state);
      // Each tile of rows asks for its share of the next block, so that memory is read while we compute.
      const Task& owner = is_last ? after : task;
      const char* next = weights_.address(space_, owner.batch, is_last ? 0 : start + depth, owner.column);
      Index step = next == from || !weights_.has_panels() ? 0 : divide_up(kPanel * bytes, task.tiles);
      if (space_.rows <= kStreamRows && step) next = from + kStreamAhead;
      Strip strip{.segments = state.segments,
                  .panels = panels,
                  .columns = task.columns,
                  .prefetch = {next, step ? weights_.operand.row * bytes : 0, step},
                  .sums = state.sums,
                  .is_first = start == 0,
                  .machine = is_last ? &state.machine : nullptr,
                  .column = task.column,
                  .scales = weights_.scales_from(space_, task.batch, task.column)};
      for (Index tile = 0; tile < task.tiles; tile++) {
        const Rows rows = left_.rows(task.tile + tile);
        strip.result = result + rows.first * result_.row, strip.pitch = result_.row * rows.step;
        if (rows.count) {
          strip.end = left_.segments(left, rows, start, depth, state.segments);
          if (is_last) state.machine.select_rows(rows);
          with_type(is_in_place_ ? weights_.operand.type : xla::kF32,
                    [&]<class T>() INLINED { multiply<T>(rows.count, strip); });
        }
        strip.prefetch.data += depth * step;
        if (weights_.depth > block_depth_) strip.sums += task_columns_ / kWidth;
      }
    }
  }

  const Left& left_;
  const Weights& weights_;
  const Program& program_;
  const Operand& result_;
  const Space& space_;
  Index block_depth_, across_, down_, task_columns_, task_tiles_, tasks_;
  bool is_in_place_;    // Whether the weights are read where they lie.
  bool keeps_weights_;  // Whether neighbouring tasks share their weights, and not their rows.
};

// Reads the program and the result, which follow the weights, and runs the product that suits their form.
template <class Left>
void multiply_by(const Weights& weights, const Left& left, Call& call, const Space& space) {
  const Program program(call, space);
  const Operand result = call.result(space, space.columns, weights.type_of_sums());
  if (call.problem) return;
  if constexpr (kLanes != 8) {
    bool rounds = weights.form == kRoundedPanels && kCpu.has_bfloat16_dots && weights.depth % kBlock == 0;
    if (rounds) return void(NarrowProduct<Bfloat16Block>(call, left, weights, program, result));
  }
  if (weights.form < kInt8Blocks) return void(Product<Left>(call, left, weights, program, result));
  with_constant<2>(1 + kCpu.has_byte_dots, [&]<int Has>() {
    if (weights.form == kInt8Blocks) NarrowProduct<ScaledBlock<8, Has == 2>>(call, left, weights, program, result);
    if (weights.form == kInt4Blocks) NarrowProduct<ScaledBlock<4, Has == 2>>(call, left, weights, program, result);
    if (weights.form == kWholeBlocks) NarrowProduct<WholeBlock<Has == 2>>(call, left, weights, program, result);
  });
}

class MatrixRows {
  EvenTiles even_;

 public:
  MatrixRows(const Operand& operand, Index rows) : even_(rows), operand(operand), tiles(even_.count) {}

  const Operand& operand;
  Index tiles;

  Rows rows(Index tile) const { return even_[tile]; }
  Index most_segments() const { return 1; }

  Segment* segments(const float* matrix, const Rows& rows, Index start, Index depth, Segment* to) const {
    *to = segment_of(matrix + start, operand.row, rows, depth);
    return to + 1;
  }
};

// Operands: the left matrix, those of the weights, and the program's inputs.
inline void product(Call& call) {
  Space space = call.space();
  Index depth = call.number("depth", 1);
  Operand left = call.operand(space, space.rows, depth);
  call.require_adjacent(left, depth);
  multiply_by(Weights(call, space, depth), MatrixRows(left, space.rows), call, space);
}
