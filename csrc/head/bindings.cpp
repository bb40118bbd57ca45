// `_rckernels.head`. Arrays arrive as addresses: rckernels/head/cpu.py answers for their sizes and types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "criterion.h"
#include "int8/kernels.h"
#include "kernels.h"

namespace py = pybind11;

namespace rck {
namespace {

using Address = std::uintptr_t;
using MaybeAddress = std::optional<Address>;
// z, prototypes, radii, target, rows, width, classes, ignore_index, is_double, threads, keep_bytes
using Inputs = std::tuple<Address, Address, MaybeAddress, MaybeAddress, Index, Index, Index, Index, bool, int, Index>;
using Outputs = std::tuple<Address, Address, Address>;
// rckernels.head.backend.LossOptions
using Options = std::tuple<double, double, double, double, double, double, double, Index, bool>;

// Work in multiply-adds of one product, below which waking threads or trading the GIL costs more than it gives.
constexpr double kLargeWork = 2e6;

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

void* required(Address address) {
  if (!address) throw py::value_error("a tensor has no memory: pass an ordinary dense tensor");
  return pointer(address);
}

void* if_given(MaybeAddress address) { return address ? required(*address) : nullptr; }

HeadGradients gradients(const Outputs& out) {
  return {pointer(std::get<0>(out)), pointer(std::get<1>(out)), pointer(std::get<2>(out))};
}

template <class T>
Index find_invalid_radius(const Head& head) {
  for (Index k = 0; head.radii && k < head.classes; ++k) {
    if (static_cast<const T*>(head.radii)[k] <= 0) return k;
  }
  return -1;
}

// Runs the kernel and returns 0; or returns 1 + the row of an invalid label, or -1 - the index of an invalid radius.
template <class Kernel>
Index run(const Inputs& inputs, Kernel kernel) {
  const auto [z, prototypes, radii, target, rows, width, classes, ignore_index, is_double, threads, keep_bytes] = inputs;
  const bool large = double(rows) * (classes + 8) * (width + 16) >= kLargeWork;
  const Head head{required(z), required(prototypes), if_given(radii), static_cast<const Index*>(if_given(target)),
                  rows, width, classes, ignore_index, is_double, large ? threads : 1, keep_bytes};
  for (Index row = 0; head.target && row < rows; ++row) {
    const Index label = head.target[row];
    if ((label < 0 || label >= classes) && label != ignore_index) return 1 + row;
  }
  if (const Index k = is_double ? find_invalid_radius<double>(head) : find_invalid_radius<float>(head); k >= 0) return -1 - k;
  std::optional<py::gil_scoped_release> released;
  if (large) released.emplace();
  kernel(head);
  return 0;
}

// Writes the [classes] criterion or, given its gradient, the [4, classes] gradient of the counts.
template <class T>
void criterion_as(Address counts, MaybeAddress grad, Index classes, bool straight_through, Address out) {
  const T *const from = static_cast<const T*>(required(counts)), *const by = static_cast<const T*>(if_given(grad));
  T* const to = static_cast<T*>(required(out));
  for (Index k = 0; k < classes; ++k) {
    const Criterion j =
        criterion(from[k], from[classes + k], from[2 * classes + k], from[3 * classes + k], straight_through);
    if (!by) to[k] = j.value;
    for (int i = 0; by && i < 4; ++i) to[i * classes + k] = by[k] * j.gradient[i];
  }
}

}  // namespace

void bind_head(py::module_ module) {
  module.def("pairwise", [](const Inputs& inputs, bool relu, Address out) {
    return run(inputs, [&](const Head& head) { RCK_DISPATCH(pairwise)(head, relu, required(out)); });
  });
  module.def("pairwise_backward", [](const Inputs& inputs, bool relu, Address grad, const Outputs& out) {
    run(inputs, [&](const Head& head) { RCK_DISPATCH(pairwise_backward)(head, relu, required(grad), gradients(out)); });
  });
  module.def("nearest_prototype", [](const Inputs& inputs, Address distances, Address indices) {
    run(inputs, [&](const Head& head) {
      Index* const nearest = static_cast<Index*>(required(indices));
      const auto search_with_bounds = RCK_DISPATCH_TO(get_int8_isa(), search_with_int8_bounds);
      if (search_with_bounds(head, static_cast<float*>(required(distances)), nearest)) return;
      RCK_DISPATCH(nearest_prototype)(head, required(distances), nearest);
    });
  });
  module.def("soft_confusion", [](const Inputs& inputs, Address out) {
    return run(inputs, [&](const Head& head) { RCK_DISPATCH(soft_confusion)(head, required(out)); });
  });
  module.def("soft_confusion_backward", [](const Inputs& inputs, Address grad, const Outputs& out) {
    return run(
        inputs, [&](const Head& head) { RCK_DISPATCH(soft_confusion_backward)(head, required(grad), gradients(out)); });
  });
  module.def("shannon_criterion", [](Address counts, Index classes, bool is_double, Address out) {
    (is_double ? criterion_as<double> : criterion_as<float>)(counts, {}, classes, false, out);
  });
  module.def("shannon_criterion_backward",
             [](Address counts, Index classes, bool is_double, bool straight_through, Address grad, Address out) {
               (is_double ? criterion_as<double> : criterion_as<float>)(counts, grad, classes, straight_through, out);
             });
  module.def("loss", [](const Inputs& inputs, MaybeAddress class_weights, const Options& given, Address value,
                        const Outputs& out, const py::object& all_reduce, Address totals, int size) {
    const LossOptions options{std::get<0>(given), std::get<1>(given), std::get<2>(given), std::get<3>(given),
                              std::get<4>(given), std::get<5>(given), std::get<6>(given), std::get<8>(given),
                              if_given(class_weights)};
    Processes processes{nullptr, pointer(totals), size};
    if (!all_reduce.is_none()) {
      processes.all_reduce = [&all_reduce] {
        py::gil_scoped_acquire acquired;
        all_reduce();
      };
    }
    return run(inputs, [&](const Head& head) {
      RCK_DISPATCH(loss)(head, options, processes, required(value), gradients(out));
    });
  });
  module.def("scale", [](bool is_double, Address factor, Address flat, const Outputs& out, Index z_size,
                         Index prototypes_size, Index classes) {
    const char* from = static_cast<const char*>(required(flat));
    for (const auto& [to, count] : {std::pair{std::get<0>(out), z_size}, std::pair{std::get<1>(out), prototypes_size},
                                    std::pair{std::get<2>(out), classes}}) {
      if (to) RCK_DISPATCH(scale)(is_double, required(factor), from, pointer(to), count);
      from += count * (is_double ? sizeof(double) : sizeof(float));
    }
  });
}

}  // namespace rck
