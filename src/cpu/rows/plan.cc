#include "cpu/plan.h"

namespace jaxops::cpu {

Job plan_rows(const RowProblem&) { return {}; }

}  // namespace jaxops::cpu
