// The pybind11 module. Each back end is a submodule with one function per kernel, called as
// kernel(fields, threads, device, stream, allocate): `fields` lists the members of the kernel's struct in order, a
// tensor as None or (address, dtype, shape, strides).
#include <pthread.h>
#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>
#include <utility>

#include "common/kernels.h"

namespace py = pybind11;

namespace {

// The parent's OpenMP threads do not exist in a forked child, which would wait for them for ever.
bool forked = false;

// Converts to whichever type the struct member that it initialises has.
struct Field {
  py::handle value;

  operator cib::Tensor() const {
    cib::Tensor tensor{nullptr, cib::DType::Absent, {1, 1, 1}, {0, 0, 0}};
    if (value.is_none()) return tensor;
    const auto parts = value.cast<py::tuple>();
    const auto shape = parts[2].cast<py::tuple>(), strides = parts[3].cast<py::tuple>();
    const size_t rank = shape.size();
    if (rank > 3) throw py::value_error("a kernel takes tensors of at most three axes");
    tensor.data = reinterpret_cast<void*>(parts[0].cast<uintptr_t>());
    tensor.dtype = static_cast<cib::DType>(parts[1].cast<int>());
    for (size_t axis = 0; axis < rank; ++axis) {
      tensor.size[3 - rank + axis] = shape[axis].cast<int64_t>();
      tensor.stride[3 - rank + axis] = strides[axis].cast<int64_t>();
    }
    return tensor;
  }
  operator bool() const { return value.cast<bool>(); }
  operator double() const { return value.cast<double>(); }
  operator cib::Bound() const { return static_cast<cib::Bound>(value.cast<int>()); }
};

template <class Args, size_t... I>
Args unpack(const py::list& fields, std::index_sequence<I...>) {
  if (fields.size() != sizeof...(I)) throw py::type_error("wrong number of kernel arguments: rebuild cibext");
  return Args{Field{PyList_GET_ITEM(fields.ptr(), I)}...};
}

void* allocate(void* owner, size_t bytes) {
  return reinterpret_cast<void*>((*static_cast<py::object*>(owner))(bytes).cast<uintptr_t>());
}

// CPU kernels run without the GIL. CUDA launchers return at once, and keep it for `allocate`.
template <class Args, size_t Fields>
void define(py::module_& backend, const char* name, void (*kernel)(const Args&, const cib::Context&)) {
  backend.def(name, [kernel](const py::list& fields, int threads, int device, uintptr_t stream, py::object scratch) {
    const Args args = unpack<Args>(fields, std::make_index_sequence<Fields>());
    const cib::Context context{forked ? 1 : threads, device, reinterpret_cast<void*>(stream), allocate, &scratch};
    if (!scratch.is_none()) return kernel(args, context);
    py::gil_scoped_release release;
    kernel(args, context);
  });
}

}  // namespace

#define CIB_DEFINE_KERNEL(name, Args, fields) define<cib::Args, fields>(backend, #name, kernels::name);
#define CIB_DEFINE_BACKEND(name)                  \
  {                                               \
    namespace kernels = cib::name;                \
    py::module_ backend = m.def_submodule(#name); \
    CIB_KERNELS(CIB_DEFINE_KERNEL)                \
  }

#ifdef CIBEXT_NO_CPU
PYBIND11_MODULE(_emulated, m) {
#else
PYBIND11_MODULE(_C, m) {
  CIB_DEFINE_BACKEND(baseline)
  m.attr("cuda_archs") = CIBEXT_CUDA_ARCHS;
  m.attr("cuda_version") = CIBEXT_CUDA_VERSION;
  m.attr("compiler") = CIBEXT_COMPILER;
  m.attr("openmp") = static_cast<bool>(CIBEXT_OPENMP);
#ifdef CIBEXT_X86
  m.attr("amd") = __builtin_cpu_is("amd") != 0;
  // A submodule exists only if this processor can run it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) CIB_DEFINE_BACKEND(avx2)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq"))
    CIB_DEFINE_BACKEND(avx512)
#endif
#endif
#ifdef CIBEXT_WITH_CUDA
  CIB_DEFINE_BACKEND(cuda)
  m.attr("cuda").cast<py::module_>().def("unusable_reason", cib::cuda::unusable_reason);
#endif
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}
