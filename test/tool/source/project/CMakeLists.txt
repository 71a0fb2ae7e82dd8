cmake_minimum_required(VERSION 3.27)
project(Miniature CXX)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_INSTALL_RPATH "${CMAKE_BINARY_DIR}/helper")

# Linked and never installed, like a library of the system.
add_subdirectory(third_party/helper helper)

set(cuda None)
if("$ENV{USE_CUDA}")
  string(REPLACE "." "" CMAKE_CUDA_ARCHITECTURES "$ENV{TORCH_CUDA_ARCH_LIST}")
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)
  set(kernels csrc/kernel.cu)
  string(REGEX REPLACE "^([0-9]+\\.[0-9]+).*" "'\\1'" cuda "${CMAKE_CUDA_COMPILER_VERSION}")

  # PyTorch's configure step, too, runs a program that links the toolkit's runtime.
  find_package(CUDAToolkit REQUIRED)
  try_run(status compiled SOURCE_FROM_CONTENT probe.cpp "int main() {}"
          LINK_OPTIONS -Wl,--no-as-needed LINK_LIBRARIES "${CUDA_CUDART}")
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "A program that links libcudart does not run: ${status}")
  endif()
endif()

add_library(early OBJECT csrc/early.cpp ${kernels})
set_target_properties(early PROPERTIES POSITION_INDEPENDENT_CODE ON)
add_library(torch SHARED csrc/late.cpp)
target_link_libraries(torch PRIVATE early helper)

# A step between the early and the late objects, at which a test can hold the build.
add_custom_target(gate COMMAND sh "${CMAKE_SOURCE_DIR}/gate.sh" VERBATIM)
add_dependencies(gate early)
add_dependencies(torch gate)

file(WRITE "${CMAKE_BINARY_DIR}/version.py"
     "__version__ = '$ENV{PYTORCH_BUILD_VERSION}'\ncuda = ${cuda}\n")
install(FILES "${CMAKE_BINARY_DIR}/version.py" DESTINATION torch)
install(TARGETS torch DESTINATION torch/lib)
