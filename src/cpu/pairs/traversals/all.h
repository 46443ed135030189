// The traversal that visits every other row of the own rows' segment.
#pragma once

#include "cpu/pairs/shares.h"

namespace jaxops::cpu {

struct AllRows {
  int joined = 1;  // How many chunks go as one.

  template <class Reducer, class Take>
  void visit(const Shares& shares, const Share& share, const Reducer&, Take take) const {
    const int64_t per_batch = ceil_div(share.others.size(), shares.chunk_rows);
    Chunk chunk{{}, 0, 0, 0, share.width, false};
    for (int64_t c = share.begin, step; c < share.end; c += step) {
      step = std::min({int64_t{joined}, share.end - c, per_batch - c % per_batch});
      chunk.again = c > share.begin && c % per_batch > 0;
      if (!chunk.again) chunk.batch = share.batch.moved(shares.batches.summed, c / per_batch);
      chunk.first = share.others.begin + c % per_batch * shares.chunk_rows;
      chunk.count = std::min(step * shares.chunk_rows, share.others.end - chunk.first);
      take(chunk);
    }
  }
};

}  // namespace jaxops::cpu
