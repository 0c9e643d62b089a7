# nvcc is run directly, because enable_language(CUDA) ends the build when a toolkit does not work.
option(PLAIT_CUDA "Build Plait's own CUDA kernels if a working nvcc is found" ON)

# Sets `result` to an nvcc command that compiles for this toolkit's GPUs, or else to nothing.
function(plait_find_nvcc result)
  set(${result} "" PARENT_SCOPE)
  if(NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cudart_static)
    return()
  endif()
  set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER} -std=c++17 -O2
           -Xcompiler=-fPIC,-fno-strict-aliasing -Wno-deprecated-gpu-targets --threads 0)
  # Code for sm_X0 runs on all of generation X, and the driver compiles the PTX for later ones.
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known
                  ERROR_QUIET)
  set(architectures 70 75 80 90 100 120)
  if(NOT TORCH_HAS_CUDA) # They can never run, and their PTX shows that they compile.
    set(architectures)
  endif()
  foreach(architecture IN LISTS architectures)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND nvcc -gencode=arch=compute_${architecture},code=sm_${architecture})
    endif()
  endforeach()
  list(APPEND nvcc -gencode=arch=compute_80,code=compute_80)

  set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe.cu)
  file(WRITE ${probe} "#include <algorithm>\n#include <cmath>\n__global__ void probe() {}\n")
  execute_process(COMMAND ${nvcc} -c ${probe} -o ${probe}.o RESULT_VARIABLE failed
                  OUTPUT_VARIABLE complaint ERROR_VARIABLE complaint)
  if(failed)
    message(WARNING "${CUDAToolkit_NVCC_EXECUTABLE} does not work with ${CMAKE_CXX_COMPILER}. "
                    "Set CUDAToolkit_ROOT to a toolkit that does.\n${complaint}")
  else()
    set(${result} ${nvcc} PARENT_SCOPE)
  endif()
endfunction()

if(PLAIT_CUDA)
  find_package(CUDAToolkit QUIET)
  plait_find_nvcc(nvcc)
endif()

if(nvcc)
  message(STATUS "Building the CUDA kernels with nvcc ${CUDAToolkit_VERSION}")
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cu)
  add_library(plait_cuda STATIC)
  foreach(source IN LISTS sources)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${source}.o)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${nvcc} -I${PROJECT_SOURCE_DIR}/src -MMD -MF ${object}.d
              -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object}
      DEPENDS ${source} ${CUDAToolkit_NVCC_EXECUTABLE}
      DEPFILE ${object}.d
      COMMENT "Building CUDA object ${source}.o"
      VERBATIM)
    target_sources(plait_cuda PRIVATE ${object})
  endforeach()
  set_target_properties(plait_cuda PROPERTIES LINKER_LANGUAGE CXX)
  # A private, static runtime needs no CUDA library to load and never meets torch's.
  target_link_libraries(plait_cuda PRIVATE CUDA::cudart_static)
  target_link_options(plait_cuda INTERFACE LINKER:--exclude-libs,libcudart_static.a)
else()
  message(STATUS "Building without the CUDA kernels; GPUs will use ATen's operators alone")
  add_library(plait_cuda STATIC no_routines.cpp)
  target_include_directories(plait_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
endif()
