// lateops._cuda. It links no torch: tensors arrive as addresses, and the stream as a handle.
#include <pybind11/pybind11.h>

#include <tuple>
#include <vector>

#include "../binding.h"
#include "launch.h"

namespace py = pybind11;
using namespace lateops;

namespace {

using TileFields = std::tuple<int, int>;
using PlaceFields = std::tuple<int, uintptr_t, int, py::function>;

// `make_bytes(device, n)` gives a tensor. Once the call has queued its work, torch's allocator only
// hands that memory to later work on the same stream, so it may then be dropped.
template <class Call>
void at_place(const TileFields& tile, const PlaceFields& place, Call call) {
  const auto [rows, programs] = tile;
  int device, multiprocessors;
  uintptr_t stream;
  py::function make_bytes;
  std::tie(device, stream, multiprocessors, make_bytes) = place;
  if (programs < 1 || multiprocessors < 1)
    throw std::invalid_argument("lateops: programs and multiprocessors must be positive");
  std::vector<py::object> scratch;
  const auto allocate = [&](size_t bytes) {
    scratch.push_back(make_bytes(device, bytes));
    return scratch.back().attr("data_ptr")().cast<uintptr_t>();
  };
  call(cuda::Tile{rows, programs}, cuda::Place{stream, multiprocessors, allocate});
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.attr("MAX_DIM") = cuda::kMaxDim;
  module.def("require_device", cuda::require_device);
  module.def("forward", [](std::string_view problem, TileFields tile, PlaceFields place) {
    at_place(tile, place,
             [&](auto&&... where) { cuda::forward(unpack<Problem>(problem), where...); });
  });
  module.def("backward", [](std::string_view problem, std::string_view gradients, TileFields tile,
                            PlaceFields place) {
    at_place(tile, place, [&](auto&&... where) {
      cuda::backward(unpack<Problem>(problem), unpack<Gradients>(gradients), where...);
    });
  });
}
