// The Python module. _native.pyi has its types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "device.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace sublet;

namespace {

template <class T, int Dimensions = 1> using Array =
    nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using MatrixArguments = std::tuple<std::string, Size, Size, Array<const uint8_t>>;
using OptionalVector = std::optional<Array<const float>>;
using TermArguments = std::tuple<Size, MatrixArguments, std::optional<MatrixArguments>, float, bool>;
using SamplingArguments = std::tuple<Array<const float>, float, Size, float, float, double>;

// A plain struct, with the arrays that it points into kept alive beside it.
template <class Plain> struct Owning : Plain {
  using Plain::Plain;

  template <class T> std::span<T> keep(const Array<T>& array) {
    arrays.emplace_back(array);
    return {array.data(), array.size()};
  }
  Vector keep(const OptionalVector& array) { return array ? keep(*array) : Vector(); }
  Matrix keep(const MatrixArguments& matrix) {
    const auto& [format, rows, columns, bytes] = matrix;
    return checked_matrix(format, rows, columns, keep(bytes));
  }

  std::vector<nb::ndarray<nb::ro>> arrays;
};

void bind_weights(nb::module_& module) {
  nb::class_<Linear>(module, "_Linear");
  nb::class_<Owning<Linear>, Linear>(module, "Linear")
      .def(
          "__init__",
          [](Owning<Linear>* self, std::string name, const MatrixArguments& matrix, const OptionalVector& bias,
             bool rounds) {
            Owning<Linear> layer;
            layer.number = number_of(name), layer.matrix = layer.keep(matrix), layer.bias = layer.keep(bias),
            layer.rounds = rounds;
            new (self) Owning<Linear>(std::move(layer));
          },
          "name"_a, "matrix"_a, "bias"_a.none(), "rounds"_a = false)
      .def(
          "delegate",
          [](Owning<Linear>& self, const Array<uint8_t, 2>& staging, bool rounds, nb::callable run, bool lends,
             Size least_rows) {
            const Size columns = staging.shape(1) / (rounds ? sizeof(uint16_t) : sizeof(float));
            const auto call = [run](Size rows) {
              const nb::gil_scoped_acquire locked;
              const auto product = nb::cast<Array<float, 2>>(run(rows), false);
              return std::span(product.data(), product.size());
            };
            self.arrays.emplace_back(staging);
            self.delegate = {staging.data(), Size(staging.shape(0)), columns, least_rows, rounds, lends, call};
          },
          "staging"_a, "rounds"_a, "run"_a, "lends"_a = false, "least_rows"_a = 0);

  nb::class_<Norm>(module, "_Norm");
  nb::class_<Owning<Norm>, Norm>(module, "Norm")
      .def("__init__",
           [](Owning<Norm>* self, std::string name, const Array<const float>& weight, float epsilon, float offset) {
             new (self) Owning<Norm>();
             self->number = number_of(name), self->weight = self->keep(weight);
             self->epsilon = epsilon, self->offset = offset;
           });

  nb::class_<Filter>(module, "_Filter");
  nb::class_<Owning<Filter>, Filter>(module, "Filter")
      .def(
          "__init__",
          [](Owning<Filter>* self, std::string name, const Array<const float>& weight, const OptionalVector& bias) {
            new (self) Owning<Filter>();
            self->number = number_of(name), self->weight = self->keep(weight), self->bias = self->keep(bias);
          },
          "name"_a, "weight"_a, "bias"_a.none());

  nb::class_<Owning<Variant>>(module, "Variant")
      .def(nb::init<>())
      .def(
          "add",
          [](Owning<Variant>& self, std::string param, const std::vector<TermArguments>& arguments,
             const OptionalVector& scale, const OptionalVector& bias) {
            std::vector<Term> terms;
            for (const auto& [start, matrix, down, factor, replaces] : arguments)
              terms.push_back(
                  {start, self.keep(matrix), down ? std::optional(self.keep(*down)) : std::nullopt, factor, replaces});
            const size_t number = number_of(param);
            if (self.patches.size() <= number) self.patches.resize(number + 1);
            require(!self.patches[number], "a param has two patches");
            self.patches[number] = std::make_unique<Patch>(std::move(terms), self.keep(scale), self.keep(bias));
          },
          "param"_a, "terms"_a, "scale"_a.none(), "bias"_a.none());
}

Cache cache_of(const Array<uint16_t, 2>& blocks) {
  return {blocks.data(), Size(blocks.shape(0)), Size(blocks.shape(1))};
}

void bind_batches(nb::module_& module) {
  nb::class_<Rows>(module, "Rows")
      .def("__init__",
           [](Rows* self, const Array<const float, 2>& values) {
             new (self) Rows(values.shape(0), values.shape(1));
             for (Size row = 0; row < self->count; row++)
               std::copy_n(values.data() + row * self->width, self->width, (*self)[row]);
           })
      .def("numpy", [](Rows& self) {
        return nb::ndarray<nb::numpy, float>(self[0], {size_t(self.count), size_t(self.width)}, nb::find(&self),
                                             {self.stride, 1});
      });

  nb::class_<Segments>(module, "Segments")
      .def(nb::init<>())
      .def(
          "append", [](Segments& self, Size rows, const Owning<Variant>* variant) { self.append(rows, variant); },
          "rows"_a, "variant"_a.none(), nb::keep_alive<1, 3>());

  nb::class_<Queue>(module, "Queue").def("scale", &Queue::scale);

  nb::class_<AttentionMetadata>(module, "AttentionMetadata")
      .def(
          "__init__",
          [](AttentionMetadata* self, const Array<uint16_t, 2>& cache, Size layers_per_block, Size heads, Size kv_heads,
             Size head_size, Size window,
             const std::tuple<std::vector<float>, float, float, Size, std::vector<float>>& rotation, Size bits) {
            const auto& [frequencies, gain, growth, period, long_frequencies] = rotation;
            new (self) AttentionMetadata(cache_of(cache), layers_per_block, heads, kv_heads, head_size, window,
                                         {frequencies, gain, growth, period, long_frequencies}, bits);
          },
          "cache"_a.noconvert(), "layers_per_block"_a, "heads"_a, "kv_heads"_a, "head_size"_a, "window"_a, "rotation"_a,
          "bits"_a, nb::keep_alive<1, 2>())
      .def("append", &AttentionMetadata::append);

  nb::class_<StateMetadata>(module, "StateMetadata")
      .def(
          "__init__",
          [](StateMetadata* self, const Array<uint16_t, 2>& cache, Size rows_per_block, Size width) {
            new (self) StateMetadata(cache_of(cache), rows_per_block, width);
          },
          "cache"_a.noconvert(), "rows_per_block"_a, "width"_a, nb::keep_alive<1, 2>())
      .def("append", &StateMetadata::append);
}

void bind_device(nb::module_& module) {
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });

  // Only the long operations let other Python threads run: taking the lock back can mean a wait.
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Device>(module, "Device")
      .def("__init__",
           [](Device* self, const std::string& isa, int threads) {
             require(threads > 0 && threads <= 1024, "an impossible number of threads");
             for (const Kernels* kernels : supported_kernels())
               if (kernels->name == isa) return void(new (self) Device(*kernels, threads));
             require(false, "this CPU lacks that instruction set");
           })
      .def("embed", &Device::embed)
      .def("linear", &Device::linear, unlocked)
      .def("norm", &Device::norm, "hidden"_a, "update"_a.none(), "norm"_a, "segments"_a)
      .def("add", &Device::add)
      .def("norm_heads", &Device::norm_heads)
      .def("attend", &Device::attend, "qkv"_a, "layer"_a, "metadata"_a, "sinks"_a = nb::none(),
           "segments"_a = nb::none(), unlocked)
      .def("convolve", &Device::convolve)
      .def("delta_rule", &Device::delta_rule, unlocked)
      .def("split_gates", &Device::split_gates)
      .def("modulate", &Device::modulate)
      .def("gate", &Device::gate)
      .def("select", &Device::select)
      .def("scale", &Device::scale, "x"_a, "factor"_a, "columns"_a = nb::none())
      .def("columns", &Device::columns)
      .def("scale_by", &Device::scale_by)
      .def("cap", &Device::cap)
      .def("route", &Device::route)
      .def("add_expert", &Device::add_expert, "hidden"_a, "x"_a, "queue"_a, "gate_up"_a, "down"_a, "segments"_a,
           "activation"_a = "silu", unlocked)
      .def("sample_rows",
           [](Device& self, const std::vector<SamplingArguments>& arguments) {
             std::vector<SamplingMetadata> rows;
             for (const auto& [logits, temperature, top_k, top_p, min_p, uniform] : arguments)
               rows.push_back({logits.data(), Size(logits.size()), temperature, top_k, top_p, min_p, uniform});
             return self.sample(rows);
           })
      .def("rank", [](Device& self, const Array<const float>& logits, Size token,
                      Size top) { return self.score({logits.data(), logits.size()}, token, top); })
      .def("burn", &Device::burn)
      .def("read",
           [](Device& self, const Array<const float>& values) { return self.read({values.data(), values.size()}); });
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a daemon thread may hold weights when the interpreter ends
  const nb::object sublet_error = nb::module_::import_("sublet.errors").attr("SubletError");
  nb::exception<std::invalid_argument>(module, "Misfit", nb::make_tuple(sublet_error, nb::handle(PyExc_ValueError)));
  bind_weights(module);
  bind_batches(module);
  bind_device(module);
}
