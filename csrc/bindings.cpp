// The pybind11 module. Each back end is a submodule with one function per kernel, called as
// kernel(values, threads, device, stream, allocate). `values` maps the name of each member of the kernel's struct to a
// torch tensor, None or an option, and may hold other names too. Tensors are read through their Python attributes.
#include <pthread.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "common/kernels.h"

namespace py = pybind11;

namespace {

// The parent's OpenMP threads do not exist in a forked child, which would wait for them for ever.
bool forked = false;

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Interned strings and torch's dtypes live as long as the process, so plain pointers to them are kept.
PyObject* intern(const std::string& name) { return owned(PyUnicode_InternFromString(name.c_str())).release().ptr(); }

std::vector<PyObject*> intern_all(std::string names) {
  std::replace(names.begin(), names.end(), ',', ' ');
  std::vector<PyObject*> result;
  std::istringstream words(names);
  for (std::string name; words >> name;) result.push_back(intern(name));
  return result;
}

cib::DType dtype_of(py::handle dtype) {
  using cib::DType;
  static const std::map<std::string, DType> by_name = {
      {"torch.float16", DType::F16}, {"torch.bfloat16", DType::BF16}, {"torch.float32", DType::F32},
      {"torch.float64", DType::F64}, {"torch.bool", DType::I8},       {"torch.int8", DType::I8},
      {"torch.uint8", DType::I8},    {"torch.int16", DType::I16},     {"torch.uint16", DType::I16},
      {"torch.int32", DType::I32},   {"torch.uint32", DType::I32},    {"torch.int64", DType::I64},
      {"torch.uint64", DType::I64}};
  static std::map<PyObject*, DType> seen;
  const auto found = seen.find(dtype.ptr());
  if (found != seen.end()) return found->second;
  const DType result = by_name.at(py::str(dtype));
  return seen[dtype.ptr()] = result;
}

void* address_of(py::handle tensor) {
  static PyObject* const data_ptr = intern("data_ptr");
  return PyLong_AsVoidPtr(owned(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr)).ptr());
}

void read(py::handle value, cib::Tensor& tensor) {
  static PyObject *const dtype = intern("dtype"), *const shape = intern("shape"), *const stride = intern("stride");
  if (value.is_none()) return void(tensor = {nullptr, cib::DType::Absent, 1, 1, 1, 0, 0, 0});
  const py::tuple sizes = owned(PyObject_GetAttr(value.ptr(), shape));
  const py::tuple strides = owned(PyObject_CallMethodNoArgs(value.ptr(), stride));
  if (sizes.size() > 3) throw py::value_error("a kernel takes tensors of at most three axes");
  const auto from_end = [](const py::tuple& axes, size_t back, int64_t missing) -> int64_t {
    return back <= axes.size() ? PyLong_AsLongLong(PyTuple_GET_ITEM(axes.ptr(), axes.size() - back)) : missing;
  };
  tensor.data = address_of(value);
  tensor.dtype = dtype_of(owned(PyObject_GetAttr(value.ptr(), dtype)));
  tensor.groups = from_end(sizes, 3, 1), tensor.group_stride = from_end(strides, 3, 0);
  tensor.rows = from_end(sizes, 2, 1), tensor.row_stride = from_end(strides, 2, 0);
  tensor.width = from_end(sizes, 1, 1), tensor.step = from_end(strides, 1, 0);
}

void read(py::handle value, bool& option) { option = value.cast<bool>(); }
void read(py::handle value, double& option) { option = value.cast<double>(); }
void read(py::handle value, cib::Bound& option) { option = static_cast<cib::Bound>(value.cast<int>()); }

template <class Members>
void read_all(const py::dict& values, const std::vector<PyObject*>& names, Members members) {
  [[maybe_unused]] auto name = names.begin();
  std::apply([&](auto&... member) { (read(values[py::handle(*name++)], member), ...); }, members);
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
  backend.def(name, [kernel, tensors = intern_all(Args::kTensorNames), options = intern_all(Args::kOptionNames)](
                        const py::dict& values, int threads, int device, uintptr_t stream, py::handle allocate) {
    Args args;
    read_all(values, tensors, args.tensors());
    read_all(values, options, args.options());
    Allocations scratch{allocate, {}};
    const cib::Context context{forked ? 1 : threads, device, reinterpret_cast<void*>(stream), scratch.take, &scratch};
    if (!allocate.is_none()) return kernel(args, context);
    py::gil_scoped_release release;
    kernel(args, context);
  });
}

}  // namespace

#define CIB_DEFINE_KERNEL(name, Args) define<cib::Args>(backend, #name, kernels::name);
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
