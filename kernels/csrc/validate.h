// Checks the indices that tensors hold, before a kernel writes anything. Python checks the shapes.
#pragma once

#include "kernels.h"

namespace k3 {

// These throw std::invalid_argument.
void validate(const KdaArgs& args);
void validate(const MlaArgs& args);

// The other ops follow no index that could lead them astray.
template <class Args>
void validate(const Args&) {}

}  // namespace k3
