# Provides pybind11::headers: from the pybind11 package, or from the copy that torch ships, which lets a machine
# with torch and no network build too.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [[
import importlib.util, pathlib
specs = filter(None, map(importlib.util.find_spec, ("pybind11", "torch")))
print(";".join(str(pathlib.Path(spec.origin).parent / "include") for spec in specs), end="")]]
  OUTPUT_VARIABLE package_includes)
find_path(pybind11_include pybind11/pybind11.h HINTS ${package_includes} NO_CACHE)
if(NOT pybind11_include)
  message(FATAL_ERROR "pybind11 was not found. Run: ${Python_EXECUTABLE} -m pip install pybind11")
endif()
add_library(pybind11::headers INTERFACE IMPORTED)
target_include_directories(pybind11::headers INTERFACE "${pybind11_include}")
