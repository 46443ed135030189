// The loops of the CPU back end.
#pragma once

#include "cpu/job.h"

namespace jaxops::cpu {

// A loop that has fewer tasks than this cuts its sums into parts. More would feed more cores, at
// the price of more partial results to store and add.
inline constexpr int64_t kEnoughTasks = 64;

Job plan(const MapProblem& problem);
Job plan(const RowProblem& problem);
Job plan(const DistanceProblem& problem);
Job plan(const PairedProblem& problem);
Job plan(const GradientProblem& problem);
Job plan(const TangentProblem& problem);
Job plan(const NeighbourProblem& problem);
Job plan(const SquareformProblem& problem);
Job plan(const KernelSumProblem& problem);
Job plan(const KernelGradientProblem& problem);
Job plan(const KernelTangentProblem& problem);
Job plan(const KernelCurvatureProblem& problem);
Job plan(const FormulaProblem& problem);
Job plan(const StretchProblem& problem);
Job plan(const BlockProblem& problem);
Job plan(const TreeProblem& problem);
Job plan(const ColumnsProblem& problem);
Job plan(const SearchProblem& problem);
Job plan(const SelectProblem& problem);
Job plan(const SearchSortedProblem& problem);

}  // namespace jaxops::cpu
