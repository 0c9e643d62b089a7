# Each device compiles the kernel for itself as it opens, so the plugins hold its text.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS formula.h kernel.h)
file(READ formula.h formula)
file(READ kernel.h kernel)
file(CONFIGURE OUTPUT kernel_text.h @ONLY
     CONTENT "#pragma once\n\ninline constexpr char kKernelText[] = R\"text(@formula@@kernel@)text\";\n")
include_directories(${CMAKE_CURRENT_BINARY_DIR})

plait_add_module(accelerators accelerator.cpp gpu.cpp vendor_library.cpp vendors.cpp)

find_package(OpenCL QUIET)
if(OpenCL_FOUND)
  plait_add_module(opencl opencl.cpp)
  target_link_libraries(plait_opencl PRIVATE OpenCL::OpenCL)
  target_compile_definitions(plait_opencl PRIVATE CL_TARGET_OPENCL_VERSION=120)
endif()
