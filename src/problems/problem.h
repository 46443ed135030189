// What a back end is asked to compute. A problem has been checked, and owns all but its elements.
#pragma once

#include <variant>

#include "problems/blocks.h"
#include "problems/columns.h"
#include "problems/histogram.h"
#include "problems/kernel_sums.h"
#include "problems/maps.h"
#include "problems/ranks.h"
#include "problems/rows.h"

namespace jaxops {

using Problem =
    std::variant<MapProblem, RowProblem, DistanceProblem, PairedProblem, GradientProblem,
                 TangentProblem, NeighbourProblem, UnitProblem, RoundingProblem, SquareformProblem,
                 KernelSumProblem, KernelGradientProblem, KernelTangentProblem,
                 KernelCurvatureProblem, FormulaProblem, StretchProblem, BlockProblem, TreeProblem,
                 ColumnsProblem, SearchProblem, HistogramProblem, ComponentsProblem,
                 FarthestProblem, SelectProblem, SearchSortedProblem>;

}  // namespace jaxops
