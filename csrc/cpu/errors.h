// For problems that the Python side never makes.
#pragma once

namespace lateops {

// Throws std::invalid_argument, which says that the CPU kernels do not take `what`.
[[noreturn]] void refuse(const char* what);

}  // namespace lateops
