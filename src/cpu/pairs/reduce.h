// The one loop of every reduction over pairs. It joins three parts that do not know each other:
//
//   traversal.visit(shares, share, reducer, take)   calls take(chunk) for the chunks that matter
//   formula.fill(chunk)                             gives a chunk's values
//   reducer.add(chunk, values)                      keeps what it needs of them, in any order
//   reducer.merge(other)                            takes in what another part has kept
//
// `shares` cuts the work into tasks, each of which makes a formula and a reducer for its share.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cpu/pairs/shares.h"

namespace jaxops::cpu {

// `cost` is in instructions per vector of pairs. finish(share, reducer) stores the results.
template <class Traversal, class MakeFormula, class MakeReducer, class Finish>
Job reduce(const Shares& shares, double cost, Traversal traversal, MakeFormula make_formula,
           MakeReducer make_reducer, Finish finish) {
  using Reducer = decltype(make_reducer(Share{}));
  const int64_t parts = shares.parts, tasks = shares.tasks();
  const auto kept = std::make_shared<std::vector<std::optional<Reducer>>>(parts > 1 ? tasks : 0);

  const auto run = [=](int64_t task) {
    const Share share = shares[task];
    auto formula = make_formula(share);
    Reducer reducer = make_reducer(share);
    traversal.visit(shares, share, reducer,
                    [&](const Chunk& chunk) { reducer.add(chunk, formula.fill(chunk)); });
    if (parts == 1) return finish(share, reducer);
    (*kept)[task].emplace(std::move(reducer));
  };
  Job job{{tasks, shares.vectors_of_pairs() * cost + 2000.0 * tasks, run}};
  if (parts == 1) return job;

  const auto merge = [=](int64_t group) {
    std::optional<Reducer>* reducers = &(*kept)[group * parts];
    for (int64_t part = 1; part < parts; ++part) reducers[0]->merge(*reducers[part]);
    finish(shares[group * parts], *reducers[0]);
  };
  job.push_back({tasks / parts, 2000.0 * tasks, merge});
  return job;
}

}  // namespace jaxops::cpu
