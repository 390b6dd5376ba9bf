// lateops._cpu. It links no torch: tensors arrive as addresses, and the thread pool as a function.
#include <pybind11/pybind11.h>
#include <sys/mman.h>

#include "../binding.h"
#include "instruction_sets.h"

namespace py = pybind11;
using namespace lateops;

PYBIND11_MODULE(_cpu, module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  py::class_<Kernels>(module, "Kernels", py::module_local())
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
          without_gil)
      .def(
          "shortlist",
          [](const Kernels& kernels, std::string_view bytes, std::string_view runs, uintptr_t pool,
             int threads) {
            auto request = unpack<ShortlistRequest>(bytes);
            std::vector<Sketches> each;
            for (size_t at = 0; at < runs.size(); at += sizeof(Sketches))
              each.push_back(unpack<Sketches>(runs.substr(at, sizeof(Sketches))));
            request.runs = each.data();
            kernels.shortlist(request, {ParallelFor(pool), threads});
          },
          without_gil);

  // A fresh gradient is written once, and with small pages faulting it in takes longer than that.
  module.def("prefer_huge_pages", [](uintptr_t address, size_t bytes) {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t kHuge = 2 << 20;
    const uintptr_t begin = (address + kHuge - 1) & -kHuge, end = (address + bytes) & -kHuge;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  });

  py::dict supported;
  for (const InstructionSet& set : supported_instruction_sets())
    supported[set.name] = py::cast(set.kernels);
  module.attr("instruction_sets") = supported;
}
