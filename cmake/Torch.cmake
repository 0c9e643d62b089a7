# Defines plait_torch from the torch that Python imports. Its libraries are linked by path, because
# find_package(Torch) demands a CUDA toolkit from a CUDA build. Devices are reached through ATen's
# dispatcher, so libtorch_cuda is never linked.
execute_process(
  COMMAND ${CMAKE_COMMAND} -E env TORCH_DEVICE_BACKEND_AUTOLOAD=0 ${Python_EXECUTABLE} -W ignore -c
          "import torch; print(torch.__path__[0], torch.__version__, int(torch.compiled_with_cxx11_abi()), int(bool(torch.version.cuda)), sep=';')"
  OUTPUT_VARIABLE torch_facts
  OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_VARIABLE torch_error
  RESULT_VARIABLE torch_failed)
if(torch_failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Run `make setup`, or install torch "
                      "and then `pip install --no-build-isolation .`\n${torch_error}")
endif()
list(POP_FRONT torch_facts TORCH_ROOT TORCH_VERSION TORCH_CXX11_ABI TORCH_HAS_CUDA)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Plait needs torch 2.11 or newer, not ${TORCH_VERSION}.")
endif()
message(STATUS "Building against torch ${TORCH_VERSION}")

add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})
find_package(OpenMP REQUIRED COMPONENTS CXX) # at::parallel_for is OpenMP code in a header.

add_library(plait_torch INTERFACE)
target_include_directories(plait_torch SYSTEM INTERFACE ${TORCH_ROOT}/include
                                                        ${TORCH_ROOT}/include/torch/csrc/api/include)
# The version is on every command line so that another torch rebuilds everything.
target_compile_definitions(plait_torch INTERFACE USE_DISTRIBUTED PLAIT_TORCH_VERSION="${TORCH_VERSION}")
target_link_libraries(plait_torch INTERFACE ${TORCH_ROOT}/lib/libtorch_cpu.so
                                            ${TORCH_ROOT}/lib/libc10.so OpenMP::OpenMP_CXX)
