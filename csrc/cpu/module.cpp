// lateops._cpu. It links no torch: tensors arrive as addresses, and the thread pool as a function.
#include <pybind11/pybind11.h>

#include "../binding.h"
#include "instruction_sets.h"

namespace py = pybind11;
using namespace lateops;

PYBIND11_MODULE(_cpu, module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  py::class_<Kernels>(module, "Kernels")
      .def(
          "forward",
          [](const Kernels& kernels, std::string_view problem, uintptr_t pool, int threads) {
            kernels.forward(unpack<Problem>(problem), {ParallelFor(pool), threads});
          },
          without_gil)
      .def(
          "backward",
          [](const Kernels& kernels, std::string_view problem, std::string_view gradients,
             uintptr_t pool, int threads) {
            kernels.backward(unpack<Problem>(problem), unpack<Gradients>(gradients),
                             {ParallelFor(pool), threads});
          },
          without_gil);

  py::dict supported;
  for (const InstructionSet& set : kInstructionSets)
    if (set.is_supported()) supported[set.name] = py::cast(set.kernels);
  module.attr("instruction_sets") = supported;
}
