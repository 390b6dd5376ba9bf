#include "errors.h"

#include <stdexcept>
#include <string>

namespace lateops {

void refuse(const char* what) {
  throw std::invalid_argument(std::string("lateops: the CPU kernels do not take ") + what);
}

}  // namespace lateops
