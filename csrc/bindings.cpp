// The pybind11 module. Each back end is a submodule with one function per kernel, called as
// kernel(values, threads, device, stream, allocate). `values` maps the name of each member of the kernel's struct to an
// option, None, a torch tensor, or (offset in bytes, model) for a tensor like `model` inside values["workspace"].
// values["layouts"] is a dict that all calls with the same shapes, strides and dtypes share. The first of them leaves
// its struct there, so that the others need read only addresses. The tensors named in the set values["any_length"] are
// exempt: they are read afresh each time.
#include <pthread.h>
#include <pybind11/pybind11.h>

#include <cstring>
#include <vector>

#include "common/kernels.h"
#include "python_tensors.h"

#ifdef __x86_64__
#include "processor.h"
#endif

namespace {

// The parent's OpenMP threads do not exist in a forked child, which would wait for them for ever.
bool forked = false;

void read(py::handle value, bool& option) { option = value.cast<bool>(); }
void read(py::handle value, int64_t& option) { option = value.cast<int64_t>(); }
void read(py::handle value, double& option) { option = value.cast<double>(); }
void read(py::handle value, cib::Bound& option) { option = static_cast<cib::Bound>(value.cast<int>()); }

// Calls f(name, member) for each of a struct's members.
template <class Members, class F>
void for_each(const std::vector<PyObject*>& names, Members members, F f) {
  [[maybe_unused]] auto name = names.begin();
  std::apply([&](auto&... member) { (f(*name++, member), ...); }, members);
}

py::handle find(const py::dict& values, PyObject* name) {
  PyObject* const value = PyDict_GetItemWithError(values.ptr(), name);
  if (!value) throw py::key_error(py::str(name));
  return value;
}

template <class Args>
Args read_args(const py::dict& values) {
  static const auto tensors = intern_all(Args::kTensorNames), options = intern_all(Args::kOptionNames);
  static PyObject *const key = intern(Args::kTensorNames), *const layouts = intern("layouts");
  static PyObject *const workspace = intern("workspace"), *const any_length = intern("any_length");
  const auto known = py::reinterpret_borrow<py::dict>(find(values, layouts));
  Args args;
  if (PyObject* const earlier = PyDict_GetItemWithError(known.ptr(), key)) {
    std::memcpy(&args, PyBytes_AS_STRING(earlier), sizeof args);
  } else {
    for_each(tensors, args.tensors(), [&](PyObject* name, cib::Tensor& tensor) {
      const py::handle value = find(values, name);
      tensor = layout_of(PyTuple_Check(value.ptr()) ? PyTuple_GET_ITEM(value.ptr(), 1) : value.ptr());
    });
    known[py::handle(key)] = py::bytes(reinterpret_cast<const char*>(&args), sizeof args);
  }
  char* base = nullptr;
  const py::handle afresh = find(values, any_length);
  for_each(tensors, args.tensors(), [&](PyObject* name, cib::Tensor& tensor) {
    if (!tensor.present()) return;
    const py::handle value = find(values, name);
    if (PySet_Contains(afresh.ptr(), name) == 1) tensor = layout_of(value);
    if (!PyTuple_Check(value.ptr())) return void(tensor.data = address_of(value));
    if (!base) base = static_cast<char*>(address_of(find(values, workspace)));
    tensor.data = base + PyLong_AsSsize_t(PyTuple_GET_ITEM(value.ptr(), 0));
  });
  for_each(options, args.options(), [&](PyObject* name, auto& option) { read(find(values, name), option); });
  return args;
}

// `allocate(bytes)` returns a tensor, which is kept until the kernel call returns.
struct Allocations {
  py::handle allocate;
  std::vector<py::object> kept;

  static void* take(void* owner, size_t bytes) {
    auto& self = *static_cast<Allocations*>(owner);
    return address_of(self.kept.emplace_back(self.allocate(bytes)));
  }
};

// CPU kernels run without the GIL. CUDA launchers return at once, and keep it for `allocate`.
template <class Args>
void define(py::module_& backend, const char* name, void (*kernel)(const Args&, const cib::Context&)) {
  backend.def(name, [kernel](const py::dict& values, int threads, int device, uintptr_t stream, py::handle allocate) {
    const Args args = read_args<Args>(values);
    Allocations scratch{allocate, {}};
    const cib::Context context{forked && allocate.is_none() ? 1 : threads, device, reinterpret_cast<void*>(stream),
                               scratch.take, &scratch};
    if (!allocate.is_none()) return kernel(args, context);
    py::gil_scoped_release release;
    kernel(args, context);
  });
}

}  // namespace

#define CIB_DEFINE_KERNEL(name, Args) define<cib::Args>(backend, #name, kernels::name);
#define CIB_DEFINE_BACKEND(name, LIST)            \
  {                                               \
    namespace kernels = cib::name;                \
    py::module_ backend = m.def_submodule(#name); \
    LIST(CIB_DEFINE_KERNEL)                       \
  }

#ifdef CIBEXT_NO_CPU
PYBIND11_MODULE(_emulated, m) {
#else
PYBIND11_MODULE(_C, m) {
  m.attr("cuda_archs") = CIBEXT_CUDA_ARCHS;
  m.attr("cuda_version") = CIBEXT_CUDA_VERSION;
  m.attr("compiler") = CIBEXT_COMPILER;
  m.attr("openmp") = static_cast<bool>(CIBEXT_OPENMP);
#ifdef __x86_64__
  m.attr("amd") = cib::is_amd();
#endif
  // A submodule exists only if it was built and this processor can run it.
#ifdef CIBEXT_WITH_BASELINE
  CIB_DEFINE_BACKEND(baseline, CIB_CPU_KERNELS)
#endif
#ifdef CIBEXT_WITH_AVX2
  if (cib::runs_avx2()) CIB_DEFINE_BACKEND(avx2, CIB_CPU_KERNELS)
#endif
#ifdef CIBEXT_WITH_AVX512
  if (cib::runs_avx512()) CIB_DEFINE_BACKEND(avx512, CIB_CPU_KERNELS)
#endif
#endif
#ifdef CIBEXT_WITH_CUDA
  CIB_DEFINE_BACKEND(cuda, CIB_KERNELS)
  m.attr("cuda").cast<py::module_>().def("unusable_reason", cib::cuda::unusable_reason);
#endif
  m.def("signature", signature);
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}
