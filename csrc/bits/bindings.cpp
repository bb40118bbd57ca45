// `_rckernels.bits`. Every array is passed as its address; rckernels/bits/ checks them and keeps them alive.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "flip.h"
#include "parity.h"
#include "repair.h"

namespace py = pybind11;

namespace rck {
namespace {

template <typename T>
T* as_pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// The tensors that hold the bits, in order.
std::vector<int64_t> owners(uintptr_t table, uintptr_t bits, int64_t count) {
  const Space space{as_pointer<int64_t>(table)};
  const Directory directory(space, count);
  std::vector<uint8_t> touched(space.count());
  for (int64_t i = 0; i < count; ++i) {
    const int64_t bit = as_pointer<int64_t>(bits)[i];
    if (bit < 0 || bit >= space.total())
      throw py::index_error("bit " + std::to_string(bit) + " is out of range; pass bits in [0, " +
                            std::to_string(space.total()) + ")");
    touched[directory.owner(bit)] = true;
  }
  std::vector<int64_t> indices;
  for (int64_t tensor = 0; tensor < space.count(); ++tensor)
    if (touched[tensor]) indices.push_back(tensor);
  return indices;
}

void bind_flips(py::module_ module) {
  module.def("owners", &owners);
  module.def("distances", [](uintptr_t table, int64_t tensor, uintptr_t bits, int64_t count, uintptr_t out) {
    for (int64_t i = 0; i < count; ++i)
      as_pointer<int64_t>(out)[i] = Space{as_pointer<int64_t>(table)}.distance(tensor, as_pointer<int64_t>(bits)[i]);
  });
  // This one keeps the GIL: no other Python thread may free a tensor, or flip a bit of the same byte, meanwhile.
  module.def("visit", [](uintptr_t table, uintptr_t bits, int64_t count, uintptr_t values) {
    visit_bits({as_pointer<int64_t>(table)}, as_pointer<int64_t>(bits), count, as_pointer<uint8_t>(values));
  });
  module.def("toggle", [](uintptr_t table, uintptr_t bits, int64_t count, uintptr_t only, uintptr_t values, int threads) {
    toggle_bits({as_pointer<int64_t>(table)}, as_pointer<int64_t>(bits), count, as_pointer<uint8_t>(only), as_pointer<uint8_t>(values), threads);
  });
  module.def("draw", [](uint64_t total, uint64_t seed, uintptr_t bits, int64_t count, int threads) {
    draw_bits({total, seed}, as_pointer<int64_t>(bits), count, threads);
  });
#ifdef RCK_CUDA
  module.def("visit_cuda", [](uintptr_t table, uintptr_t bits, int64_t count, uintptr_t values, int device,
                              uintptr_t stream) {
    gpu::visit_bits({as_pointer<int64_t>(table)}, as_pointer<int64_t>(bits), count, as_pointer<uint8_t>(values), device, stream);
  });
  module.def("draw_cuda", [](uint64_t total, uint64_t seed, uintptr_t bits, int64_t count, int device,
                             uintptr_t stream) {
    gpu::draw_bits({total, seed}, as_pointer<int64_t>(bits), count, device, stream);
  });
#endif
}

using Fields = std::array<int64_t, 4>;

Segment as_segment(const Fields& fields) { return {fields[0], fields[1], fields[2], fields[3]}; }

// Segments converted once, for any number of scans.
struct Table {
  std::vector<int64_t> starts{0};
  std::vector<Segment> segments;

  explicit Table(const std::vector<Fields>& rows) {
    for (const Fields& fields : rows) {
      segments.push_back(as_segment(fields));
      starts.push_back(starts.back() + segments.back().blocks());
    }
  }
  Blocks blocks() const { return {starts.data(), segments.data(), int64_t(segments.size()), starts.back()}; }
};

py::bytes as_bytes(const std::vector<Correction>& corrections) {
  return {reinterpret_cast<const char*>(corrections.data()), corrections.size() * sizeof(Correction)};
}

// For each tensor: a block beyond repair or None, then the int64 corrections to its data and to its records.
py::list decode(const std::vector<std::pair<Fields, std::vector<int64_t>>>& arguments, int threads, int device,
                uintptr_t stream) {
  std::vector<Suspects> tensors;
  for (const auto& [fields, blocks] : arguments) tensors.push_back({as_segment(fields), blocks});
  std::vector<Decoded> decoded;
  {
    py::gil_scoped_release released;
    decoded = decode_all(tensors, threads, device, stream);
  }
  py::list results;
  for (const Decoded& each : decoded) results.append(py::make_tuple(each.unrecoverable, as_bytes(each.data), as_bytes(each.records)));
  return results;
}

void bind_parity(py::module_ module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  module.attr("BLOCK") = kBlock;
  module.def("record_bytes", [](int checks) { return record_bytes(checks); });
  module.def("decode", &decode);
  py::class_<Table> table(module, "Table");
  table.def(py::init<const std::vector<Fields>&>());
  table.def_readonly("starts", &Table::starts);
  table.def("encode", [](const Table& self, int threads) { encode(self.blocks(), threads); }, Unlocked());
  table.def("scan", [](const Table& self, int threads) { return scan(self.blocks(), threads); }, Unlocked());
#ifdef RCK_CUDA
  table.def("encode_cuda", [](const Table& self, uintptr_t scratch, int device, uintptr_t stream) {
    gpu::encode(self.blocks(), as_pointer<int64_t>(scratch), device, stream);
  });
  table.def("scan_cuda", [](const Table& self, uintptr_t scratch, int device, uintptr_t stream) {
    gpu::scan(self.blocks(), as_pointer<int64_t>(scratch), device, stream);
  });
  table.def("is_intact_cuda", [](const Table& self, int device, uintptr_t stream) {
    return gpu::is_intact(self.blocks(), device, stream);
  }, Unlocked());
  module.def("store_bytes_cuda", [](uintptr_t pairs, int64_t count, int device, uintptr_t stream) {
    gpu::store_bytes(as_pointer<int64_t>(pairs), count, device, stream);
  });
#endif
}

}  // namespace

void bind_bits(py::module_ module) {
  bind_flips(module);
  bind_parity(module);
}

}  // namespace rck
