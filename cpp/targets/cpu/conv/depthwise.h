// One filter for each channel, which reads that channel or its small group: by pieces of output lines.
#pragma once

#include "targets/cpu/conv/geometry.h"
#include "targets/cpu/gemm/epilogue.h"
#include "targets/cpu/gemm/packing.h"

namespace sardonyx::cpu {

// The weights are a single panel.
std::function<void(const ScratchMemory& scratch)> plan_depthwise(const Geometry& geometry,
                                                                 const GemmTypes& types,
                                                                 const Panels& weights, int group,
                                                                 const Epilogue& epilogue, ThreadPool& pool,
                                                                 ScratchLayout& layout);

}  // namespace sardonyx::cpu
