// Runs one instruction set's kernels, under qemu-user, on tensors in a file that it shares with the
// tests. Usage: serve INSTRUCTION_SET DESCRIPTOR BYTES
#include <sys/mman.h>

#include <cstdio>
#include <string>

#include "../../csrc/cpu/instruction_sets.h"

int main(int, char** arguments) {
  using namespace lateops;
  void* arena = mmap(nullptr, std::stoull(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED,
                     std::stoi(arguments[2]), 0);
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (set.name != std::string(arguments[1])) continue;
    // It first gives the arena's address. Then each request is a letter and its structs, and each
    // reply says whether the kernels took them.
    std::fwrite(&arena, sizeof arena, 1, stdout);
    for (bool taken = true;; std::putchar(taken)) {
      std::fflush(stdout);
      taken = true;
      Problem problem;
      Gradients gradients;
      const int pass = std::getchar();
      if (pass == 's') {
        ShortlistRequest request;
        if (std::fread(&request, sizeof request, 1, stdin) != 1) return 0;
        std::vector<Sketches> runs(request.run_count);
        if (std::fread(runs.data(), sizeof(Sketches), runs.size(), stdin) != runs.size()) return 0;
        request.runs = runs.data();
        set.kernels.shortlist(request, {nullptr, 1});
        continue;
      }
      if (std::fread(&problem, sizeof problem, 1, stdin) != 1) return 0;
      if (pass == 'f') taken = set.kernels.forward(problem, {nullptr, 1});
      else if (std::fread(&gradients, sizeof gradients, 1, stdin) == 1)
        taken = set.kernels.backward(problem, gradients, {nullptr, 1});
    }
  }
  return 1;
}
