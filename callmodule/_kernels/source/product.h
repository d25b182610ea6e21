// Rows times a matrix, in blocks that stay in the cache, with a program applied to each finished tile.
#pragma once

#include "threads.h"
#include "weights.h"

// `Left` has `tiles`, each of which is `rows(tile)`. Its `segments` says where their values are.
template <class Left>
class Product {
 public:
  Product(Call& call, const Left& left, const Weights& weights, const Program& program, const Operand& result)
      : left_(left), weights_(weights), program_(program), result_(result), space_(program.space) {
    double vectors = double(space_.batches) * most(space_.rows, 4) * divide_up(space_.columns, kLanes);
    Team team(call, vectors * (weights.depth / 2.0 + program.cycles));
    plan(team.wanted_tasks());
    Index sums = weights.depth > block_depth_ ? task_tiles_ * task_columns_ / kWidth : 1;
    Index packed = weights.is_read_in_place() ? 0 : block_depth_ * task_columns_;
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
    block_depth_ = weights_.has_panels ? divide_up(weights_.depth, blocks) : least(weights_.depth, kBlockDepth);
    Index across = divide_up(space_.columns, kWidth), down = left_.tiles;
    across_ = divide_up(across, most(1, kBlockWeights / block_depth_ / kWidth));
    down_ = divide_up(down, weights_.is_read_in_place() ? kTaskTiles : 4 * kTaskTiles);
    // Threads share out the weights or the rows, whichever is more to read. Rows then stay with one core between
    // kernels.
    double count = double(weights_.depth) * space_.columns;
    keeps_weights_ = !weights_.is_read_in_place() || count > kSharedCacheWeights ||
                     count > double(space_.rows) * (weights_.depth + space_.columns);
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

  Panels block(const Task& task, const char* from, Index depth, State& state) const {
    if (weights_.is_read_in_place()) return {reinterpret_cast<const float*>(from), weights_.operand.row};
    Index size = task.columns * (kBlockDepth + 1) + depth;
    if (from != state.packed_from || size != state.packed_size) {
      weights_.convert(from, depth, task.column, task.columns, state.packed);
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
      const Panels panels = block(task, from, depth, state);
      // Each tile of rows asks for its share of the next block, so that memory is read while we compute.
      const Task& owner = is_last ? after : task;
      const char* next = weights_.address(space_, owner.batch, is_last ? 0 : start + depth, owner.column);
      Index step = next == from || !weights_.has_panels ? 0 : divide_up(kPanel * bytes, task.tiles);
      Strip strip{.segments = state.segments,
                  .panels = panels,
                  .columns = task.columns,
                  .prefetch = {next, step ? weights_.operand.row * bytes : 0, step},
                  .sums = state.sums,
                  .is_first = start == 0,
                  .machine = is_last ? &state.machine : nullptr,
                  .column = task.column};
      for (Index tile = 0; tile < task.tiles; tile++) {
        const Rows rows = left_.rows(task.tile + tile);
        strip.result = result + rows.first * result_.row, strip.pitch = result_.row * rows.step;
        if (rows.count) {
          strip.end = left_.segments(left, rows, start, depth, state.segments);
          if (is_last) state.machine.select_rows(rows);
          multiply(rows.count, strip);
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
  bool keeps_weights_;  // Whether neighbouring tasks share their weights, and not their rows.
};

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

// Operands: the left matrix, the weights, an index if the weights are one of a `stack`, and the program's inputs.
inline void product(Call& call) {
  Space space = call.space();
  Index depth = call.number("depth", 1), stack[2] = {1, 0};  // How many there are, and how far apart.
  bool is_stacked = call.numbers("stack").count && call.read("stack", stack, 2, 1);
  Operand left = call.operand(space, space.rows, depth);
  call.require_adjacent(left, depth);
  Weights weights(call, space, depth, call.times(stack[0] - 1, stack[1]));
  Operand index = is_stacked ? call.operand(space, 1, 1, 0, xla::kS32) : Operand{};
  Program program(call, space);
  Operand result = call.result(space, space.columns);
  if (call.problem) return;
  Index chosen = is_stacked ? most(0, least(*static_cast<int32_t*>(index.data), stack[0] - 1)) : 0;
  weights.operand.data = static_cast<char*>(weights.operand.data) + chosen * stack[1] * bytes_of(weights.operand.type);
  Product<MatrixRows>(call, MatrixRows(left, space.rows), weights, program, result);
}
