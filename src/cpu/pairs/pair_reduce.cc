// A user's formula, with each of the reducers and either traversal.
#include "cpu/pairs/formulas/compiled.h"
#include "cpu/pairs/reduce.h"
#include "cpu/pairs/reducers/deposits.h"
#include "cpu/pairs/reducers/of_formulas.h"
#include "cpu/pairs/traversals/all.h"
#include "cpu/pairs/traversals/tree.h"

namespace jaxops::cpu {
namespace {

// `overhead` is the traversal's, in instructions per vector of pairs.
template <class T, class Reducer>
Job reduce_formula(const FormulaProblem& given, const auto& shares, auto traversal,
                   double overhead) {
  const auto problem = std::make_shared<const FormulaProblem>(given);
  const double cost = given.code.instructions + overhead;
  const auto deposits =
      std::make_shared<const Deposits<T>>(given, shares.tasks(), shares.vectors_of_pairs() * cost);
  Job job = reduce(
      shares, cost, traversal,
      [problem, deposits, rows = shares.most_chunk_rows()](const Share& share) {
        return Compiled<T>(*problem, share, rows, deposits->of_task(share.task));
      },
      [problem](const Share& share) { return Reducer(*problem, share); },
      [problem](const Share& share, Reducer& reducer) {
        for (int r = 0; r < share.count; ++r) reducer.finish(*problem, share, r);
      });
  Deposits<T>::take_over(deposits, job);
  return job;
}

template <class T, class Reducer>
Job of_all_pairs(const FormulaProblem& problem) {
  // As for knn: a part's lists start empty, and a task holds a bounded number of their entries.
  const int64_t entries = problem.k * std::max<int64_t>(problem.code.reals, 1);
  const Shares shares =
      Shares::of<T>(problem, true, 256 * (problem.k + 3),
                    std::max<int64_t>((1 << 20) / std::max<int64_t>(entries, 1), 1));
  return reduce_formula<T, Reducer>(problem, shares, AllRows{}, 4);
}

template <class T, class Reducer>
Job of_near_pairs(const FormulaProblem& problem) {
  const auto groups = std::make_shared<const Groups<T>>(problem, *problem.space, Norm::kEuclidean);
  const NearLeaves leaves{problem.code.reducer == FormulaReducer::kSmallest};
  Job job = groups->stages();
  for (Stage& stage : reduce_formula<T, Reducer>(problem, GroupShares<T>{groups}, leaves, 20))
    job.push_back(std::move(stage));
  return job;
}

}  // namespace

Job plan(const FormulaProblem& problem) {
  return visit_formula_reducer(problem, [&]<class Reducer, class T>(std::type_identity<Reducer>,
                                                                    T) {
    return problem.space ? of_near_pairs<T, Reducer>(problem) : of_all_pairs<T, Reducer>(problem);
  });
}

}  // namespace jaxops::cpu
