// Rows times a matrix in lower precision. A task narrows some rows once, and takes them across many columns.
//
// A row's blocks and the order of their sums depend on nothing else, so neither do its bits.
#pragma once

#include "blocks.h"
#include "threads.h"
#include "weights.h"

// `Left` is as for `Product`.
template <class Block>
class NarrowProduct {
 public:
  template <class Left>
  NarrowProduct(Call& call, const Left& left, const Weights& weights, const Program& program, const Operand& result)
      : weights_(weights), result_(result), space_(program.space), blocks_(divide_up(weights.depth, kBlock)) {
    // Reading the weights from memory takes about as long as the sums of 16 rows.
    double vectors = double(space_.batches) * most(space_.rows, 16) * divide_up(space_.columns, kLanes);
    Team team(call, vectors * (weights.depth / 4.0 + program.cycles));
    const Index tile_blocks = blocks_ * kRows, strips = divide_up(space_.columns, kWidth);
    // Splitting the columns has more threads narrow the same rows, so that is left for when the rows are few.
    const Index fitting = most(1, kTaskBytes / (tile_blocks * sizeof(Block)));
    const Index tiles = least(least(kTaskTiles, fitting), most(kFewestTiles, divide_up(left.tiles, team.size)));
    const Index down = divide_up(left.tiles, tiles), groups = space_.batches * down;
    const Index across = least(strips, divide_up(team.wanted_tasks(), groups));
    const Index segments = left.most_segments();
    team.run(groups * across, segments * sizeof(Segment) + tiles * tile_blocks * sizeof(Block),
             [&](Worker& worker, Index task) {
               Machine machine(program);
               Segment* found = reinterpret_cast<Segment*>(worker.scratch);
               Block* blocks = reinterpret_cast<Block*>(found + segments);
               Rows rows[kTaskTiles];
               Index held = -1, count = 0;
               do {
                 const Index group = task / across, batch = group / down, x = task % across;
                 if (group != held) {
                   Index first = left.tiles * (group % down) / down;
                   held = group, count = left.tiles * (group % down + 1) / down - first;
                   for (Index at = 0; at < count; at++) {
                     rows[at] = left.rows(first + at);
                     if (rows[at].count) narrow(left, batch, rows[at], found, blocks + at * tile_blocks);
                   }
                   machine.select_batch(batch);
                 }
                 multiply(batch, strips * x / across, strips * (x + 1) / across, rows, count, blocks, machine);
               } while (worker.take(task));
             });
  }

 private:
  static constexpr Index kTaskTiles = 8, kFewestTiles = 3, kTaskBytes = 192 << 10;

  template <class Left>
  void narrow(const Left& left, Index batch, const Rows& rows, Segment* found, Block* to) const {
    float joined[kBlockDepth];
    for (Index start = 0; start < weights_.depth; start += kBlockDepth, to += kMostBlocks * kRows) {
      const Index depth = least(kBlockDepth, weights_.depth - start), room = round_up(depth, kBlock);
      const Segment* end = left.segments(left.operand.at(space_, batch), rows, start, depth, found);
      const bool is_one_run = end == found + 1 && found->length == room;
      if (!is_one_run) memset(joined, 0, room * sizeof(float));
      for (int r = 0; r < rows.count; r++) {
        for (const Segment* each = found; each != end && !is_one_run; each++) {
          memcpy(joined + each->start, each->rows[r], each->length * sizeof(float));
        }
        Block::narrow(is_one_run ? found->rows[r] : joined, room / kBlock, to + r);
      }
    }
  }

  // A strip is one tile wide.
  OUTLINED void multiply(Index batch, Index strip, Index end, const Rows* rows, Index tiles, const Block* blocks,
                         Machine& machine) const {
    const Operand &own = weights_.operand, &scales = weights_.scales;
    float* const result = result_.at(space_, batch);
    for (Index column = strip * kWidth; column < end * kWidth; column += kWidth) {
      const int columns = least(kWidth, space_.columns - column);
      const BlockWeights weights{
          weights_.address(space_, batch, 0, column), own.row * bytes_of(own.type),
          scales.data ? scales.at<Bfloat16>(space_, batch) + column / kPanel * scales.row : nullptr, scales.row};
      for (Index tile = 0; tile < tiles; tile++) {
        if (!rows[tile].count) continue;
        float* const to = result + rows[tile].first * result_.row + column;
        const Index pitch = result_.row * rows[tile].step;
        machine.select_rows(rows[tile]);
        machine.select_columns(column, columns);
        if (tiles > 1) machine.prefetch_residual(0), prefetch_tile<true>(to, pitch);
        Tile sums;
        with_constant<kRows>(rows[tile].count, [&]<int R>() INLINED {
          with_constant<kWidth / kPanel>(divide_up(columns, kPanel), [&]<int Panels>() INLINED {
            sum<R, Panels * kPanel / kLanes>(blocks + tile * blocks_ * kRows, weights, tile == 0, sums);
          });
        });
        machine.run(sums, columns, to, pitch);
      }
    }
  }

  // If it `fetches`, it asks for the weights of the next strip, or for its own further on.
  template <int R, int W>
  OUTLINED void sum(const Block* rows, const BlockWeights& first, bool fetches, Tile& sums) const {
    BlockWeights weights = first;
    constexpr int kPanels = W * kLanes / kPanel;
    constexpr bool kIsStream =
        R <= kStreamRows && Block::kWeightBytes >= kBlock * kPanel;  // 4 bits take longer to use.
    EACH_VECTOR store(sums.values[r] + v * kLanes, Vector(0));
    ROLLED for (const Block* end = rows + blocks_ * kRows; rows != end; rows += kRows) {
      UNROLLED for (int panel = 0; panel < kPanels; panel++) {
        if (!fetches) break;
        const char* own = weights.data + panel * weights.pitch;
        UNROLLED for (int at = 0; at < Block::kWeightBytes; at += 64) {
          __builtin_prefetch(own + (kIsStream ? kStreamAhead : kPanels * weights.pitch) + at, 0, kIsStream ? 3 : 2);
        }
        if (weights.scales) __builtin_prefetch(weights.scales + (kPanels + panel) * weights.scales_pitch, 0, 2);
      }
      Block::template add_to<R, W>(sums, rows, weights);
      weights.data += Block::kWeightBytes;
      if (weights.scales) weights.scales += kPanel;
    }
  }

  const Weights& weights_;
  const Operand& result_;
  const Space& space_;
  const Index blocks_;
};
