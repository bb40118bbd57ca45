// `_rckernels.int8`. Arrays arrive as addresses: rckernels/int8 answers for their sizes and types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "kernels.h"

namespace py = pybind11;

namespace rck {
namespace {

using Address = std::uintptr_t;
using LayerFields = std::tuple<std::array<Address, 6>, Index, Index>;  // in the order of Layer
using FaultFields = std::tuple<Index, Index, Word>;

template <class T>
T* to_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

Layer to_layer(const LayerFields& fields) {
  const auto& [arrays, input_count, output_count] = fields;
  return {to_pointer<Word>(arrays[0]),  to_pointer<Word>(arrays[1]), to_pointer<float>(arrays[2]), to_pointer<float>(arrays[3]),
          to_pointer<float>(arrays[4]), to_pointer<Word>(arrays[5]), input_count,                  output_count};
}

AccumulatorFault to_fault(const FaultFields& fields) { return {std::get<0>(fields), std::get<1>(fields), std::get<2>(fields)}; }

}  // namespace

Isa get_int8_isa() {
#if defined(__x86_64__)
  if (active_isa() == Isa::avx512 && !__builtin_cpu_supports("avx512vnni")) return Isa::avx2;
#endif
  return active_isa();
}

void bind_int8(py::module_ module) {
  using ReleaseGil = py::call_guard<py::gil_scoped_release>;
  module.attr("ROTATION_SIZE") = kRotationSize;
  module.attr("OUTPUT_ALIGNMENT") = kOutputAlignment;
  module.def("has_simd", [] { return get_int8_isa() != Isa::baseline; });
  module.def(
      "quantize_layer",
      [](const LayerFields& layer, Address weight, Address weight_scales, int thread_count) {
        RCK_DISPATCH_TO(get_int8_isa(), quantize_layer)(to_layer(layer), to_pointer<float>(weight), to_pointer<float>(weight_scales), thread_count);
      },
      ReleaseGil());
  module.def(
      "apply_linear",
      [](const LayerFields& layer, Address input, Address residual, Address output, Index row_count, float norm_epsilon,
         bool has_gelu, int thread_count, const FaultFields& fault) {
        return RCK_DISPATCH_TO(get_int8_isa(), apply_linear)(
            to_layer(layer), {to_pointer<float>(input), to_pointer<float>(residual), to_pointer<float>(output), row_count,
                              norm_epsilon, has_gelu, thread_count, to_fault(fault)});
      },
      ReleaseGil());
  module.def(
      "apply_attention",
      [](Address qkv, Address output, Index batch_size, Index token_count, Index head_count, Index head_size, int thread_count,
         const FaultFields& fault) {
        return RCK_DISPATCH_TO(get_int8_isa(), apply_attention)({to_pointer<float>(qkv), to_pointer<float>(output), batch_size,
                                                                 token_count, head_count, head_size, thread_count, to_fault(fault)});
      },
      ReleaseGil());
}

}  // namespace rck
