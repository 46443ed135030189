// The GPU's kernels around a user's formula, which formula_cpu.h describes.
#pragma once

#define JAXOPS_KERNELS_ONLY

#include "custom/cuda_formula/reducers.h"

#define JAXOPS_EXPORT_AS(Name, Formula)            \
  using Exported = jaxops::formula::Name<Formula>; \
  JAXOPS_EXPORT_KERNEL(jaxops15_entry, Exported)
#define JAXOPS_EXPORT_sum(Formula) JAXOPS_EXPORT_AS(FormulaSums, Formula)
#define JAXOPS_EXPORT_store(Formula) JAXOPS_EXPORT_AS(FormulaStore, Formula)
#define JAXOPS_EXPORT_logsumexp(Formula) JAXOPS_EXPORT_AS(FormulaLogSumExp, Formula)
#define JAXOPS_EXPORT_smallest(Formula) JAXOPS_EXPORT_AS(FormulaSmallest, Formula)
