// The `_rckernels` module: its submodules, and what this build and processor can run.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <vector>

#include "isa.h"

namespace py = pybind11;

namespace rck {

void bind_head(py::module_ module);
void bind_bits(py::module_ module);
void bind_int8(py::module_ module);

namespace {

// In the order of Isa.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"baseline"};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2"))) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    names.push_back("avx512");
#endif
  return names;
}

Isa active = static_cast<Isa>(instruction_sets().size() - 1);

void use_instruction_set(const std::string& name) {
  const auto names = instruction_sets();
  const auto match = std::find(names.begin(), names.end(), name);
  if (match == names.end()) throw py::value_error("this processor does not run the instruction set '" + name + "'");
  active = static_cast<Isa>(match - names.begin());
}

}  // namespace

Isa active_isa() { return active; }

}  // namespace rck

PYBIND11_MODULE(_rckernels, module) {
  module.def("instruction_sets", &rck::instruction_sets);
  module.def("use_instruction_set", &rck::use_instruction_set);
#ifdef RCK_CUDA
  module.attr("has_cuda") = true;
#else
  module.attr("has_cuda") = false;
#endif
  rck::bind_head(module.def_submodule("head"));
  rck::bind_bits(module.def_submodule("bits"));
  rck::bind_int8(module.def_submodule("int8"));
}
