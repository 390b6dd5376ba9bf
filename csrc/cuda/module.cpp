// lateops._cuda. It links no torch: tensors arrive as addresses, and the stream as a handle.
#include <pybind11/pybind11.h>

#include <vector>

#include "../binding.h"
#include "launch.h"

namespace py = pybind11;
using namespace lateops;

namespace {

// `make_bytes(n)` gives a tensor. Once the call has queued its work, torch's allocator only hands
// that memory to later work on the same stream, so it may then be dropped.
template <class Call>
void at_place(int device, uintptr_t stream, const py::function& make_bytes, Call call) {
  std::vector<py::object> scratch;
  call(cuda::Place{device, stream, [&](size_t bytes) {
                     scratch.push_back(make_bytes(device, bytes));
                     return scratch.back().attr("data_ptr")().cast<uintptr_t>();
                   }});
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.attr("MAX_DIM") = cuda::kMaxDim;
  module.def("require_device", cuda::require_device);
  module.def("forward", [](std::string_view problem, int device, uintptr_t stream,
                           const py::function& make_bytes) {
    at_place(device, stream, make_bytes,
             [&](const cuda::Place& place) { cuda::forward(unpack<Problem>(problem), place); });
  });
  module.def("backward", [](std::string_view problem, std::string_view gradients, int device,
                            uintptr_t stream, const py::function& make_bytes) {
    at_place(device, stream, make_bytes, [&](const cuda::Place& place) {
      cuda::backward(unpack<Problem>(problem), unpack<Gradients>(gradients), place);
    });
  });
}
