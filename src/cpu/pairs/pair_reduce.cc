// A user's formula, with each of the reducers.
#include "cpu/pairs/pair_reduce.h"

#include "cpu/agenda.h"
#include "cpu/pairs/formulas/compiled.h"
#include "cpu/pairs/reduce.h"
#include "cpu/pairs/reducers/deposits.h"
#include "cpu/pairs/reducers/of_formulas.h"
#include "cpu/pairs/traversals/all.h"

namespace jaxops::cpu {
namespace {

template <class T, class Reducer>
Job of_all_pairs(const FormulaProblem& given) {
  const auto problem = std::make_shared<const FormulaProblem>(given);
  // As for knn: a part's lists start empty, and a task holds a bounded number of their entries.
  const int64_t entries = given.k * std::max<int64_t>(given.code.for_own.reals, 1);
  const Shares shares =
      Shares::of<T>(given, true, 256 * (given.k + 3),
                    std::max<int64_t>((1 << 20) / std::max<int64_t>(entries, 1), 1));
  const double cost = given.code.instructions + 4;
  const auto deposits =
      std::make_shared<const Deposits<T>>(given, shares.tasks(), shares.vectors_of_pairs() * cost);
  Job job = reduce(
      shares, cost, AllRows{},
      [problem, deposits, rows = shares.most_chunk_rows()](const Share& share) {
        return Compiled<T>(*problem, share, rows, deposits->of_task(share.task));
      },
      [problem](const Share& share) { return Reducer(*problem, share); },
      [problem](const Share& share, Reducer& reducer) {
        for (int r = 0; r < share.count; ++r) reducer.finish(*problem, share, r);
      });
  if (deposits->copies() == 0) return job;

  Agenda agenda;
  agenda.add_parts(deposits->copies());
  for (int64_t task = 0; task < shares.tasks(); ++task)
    agenda.add_task(), agenda.claim(deposits->copy_of(task));
  job[0] = agenda.stage(job[0].instructions, std::move(job[0].run));
  return Deposits<T>::around(deposits, std::move(job));
}

}  // namespace

Job plan(const FormulaProblem& problem) {
  if (problem.space) return reduce_near_pairs(problem);
  if (problem.code.has_both_sides()) return sum_for_both_sides(problem);
  return visit_formula_reducer(problem,
                               [&]<class Reducer, class T>(std::type_identity<Reducer>, T) {
                                 return of_all_pairs<T, Reducer>(problem);
                               });
}

}  // namespace jaxops::cpu
