// How threads share out the pairs within a radius.
#pragma once

#include "cuda/tree/formula_kernel.h"
#include "custom/cuda_formula/types.h"

namespace jaxops::formula {

// As AllPairs, for a thread that has an own row to itself, and walks a tree for it.
template <class Formula>
struct NearPairs : cuda::RadiusKernel<T> {
  template <class Take>
  struct Image {
    const NearPairs& kernel;
    const Pack<int64_t, kArrays>& at;
    cuda::Walker<T>& walker;
    int code;
    Take& take;

    JAXOPS_DEVICE Real read(Array array, int64_t index) const {
      return cuda::load(kernel.arrays[array - kOwn] + at[array] + index);
    }
    struct Row {
      const Image& image;
      int64_t j;

      JAXOPS_DEVICE Real other(int c) const { return image.read(kOther, j * Formula::kOther + c); }
    };

    JAXOPS_DEVICE Real own(int c) const {
      return read(kOwn, int64_t{walker.query} * Formula::kOwn + c);
    }
    JAXOPS_DEVICE Real parameter(int c) const { return read(kParameters, c); }
    JAXOPS_DEVICE Real lookup(Integer place) const {
      return read(kParameters, Formula::kParameters + below(Formula::kTable, place));
    }
    JAXOPS_DEVICE Real shift(int c) const { return walker.images.shift(code, c); }

    template <class Body>
    JAXOPS_DEVICE void each(Real absent, Body body) const {
      walker.find(code, false, [&](Candidate<T> found) {
        auto values = body(Row{*this, found.index});
        values.mask(absent);
        take(found.index << 32 | code, values);
      });
    }
  };

  JAXOPS_DEVICE int64_t thread() const {
    return cuda::block_index() * kThreads + cuda::thread_index();
  }
  JAXOPS_DEVICE bool leads() const { return thread() < threads; }
  JAXOPS_DEVICE cuda::Walker<T> walker() const {
    const auto [batch, place] = rows.divide(thread());
    const auto at = batches.locate(batch);
    return {space, at, cuda::Walker<T>::query_at(space, at, place)};
  }

  // Here j is an index above the code of its image.
  template <class Take>
  JAXOPS_DEVICE int64_t for_pairs(Take take) const {
    if (!leads()) return 0;
    const int64_t batch = rows.divide(thread()).quotient;
    const auto at = batches.locate(batch);
    cuda::Walker<T> own = walker();
    if (own.aim_at_radius())
      own.images.for_each(false,
                          [&](int code) { Formula::run(Image<Take>{*this, at, own, code, take}); });
    return batch * space.n + own.query;
  }

  static JAXOPS_DEVICE void across_warps(Shared&, T, T, auto) {}
};

}  // namespace jaxops::formula
