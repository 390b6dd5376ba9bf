// lateops._cpu. It links no torch: tensors arrive as addresses, and the thread pool as a function.
#include <pybind11/pybind11.h>

#include "../binding.h"
#include "instruction_sets.h"
#include "interruption.h"

namespace py = pybind11;
using namespace lateops;

namespace {

unsigned long main_thread;  // the only one on which Python handles signals

// Releases the GIL for a call, and takes it back now and then to run the signal handlers. When
// one of them raises, its exception stays set while Interrupted unwinds the kernels.
class WithoutGil {
 public:
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  static bool handler_raised(void* state) {
    PyEval_RestoreThread(static_cast<PyThreadState*>(state));
    const bool raised = PyErr_CheckSignals() != 0;
    PyEval_SaveThread();
    return raised;
  }

  PyThreadState* const state_ = PyEval_SaveThread();
  Interruption interruption_{handler_raised, state_};
  const Interruption::Joined joined_{PyThread_get_thread_ident() == main_thread ? &interruption_
                                                                                : nullptr};
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.def("find_main_thread", [] {
    main_thread =
        py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  });
  module.attr("find_main_thread")();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Interrupted&) {
    }
  });

  const auto without_gil = py::call_guard<WithoutGil>();
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def(
          "forward",
          [](const Kernels& kernels, std::string_view problem, uintptr_t pool, int threads) {
            return kernels.forward(unpack<Problem>(problem), {ParallelFor(pool), threads});
          },
          without_gil)
      .def(
          "backward",
          [](const Kernels& kernels, std::string_view problem, std::string_view gradients,
             uintptr_t pool, int threads) {
            return kernels.backward(unpack<Problem>(problem), unpack<Gradients>(gradients),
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

  py::dict supported;
  for (const InstructionSet& set : supported_instruction_sets())
    supported[set.name] = py::cast(set.kernels);
  module.attr("instruction_sets") = supported;
}
