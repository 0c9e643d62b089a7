# Each device compiles the kernel for itself as it opens, so the plugins hold its text.
set(shared ${PROJECT_SOURCE_DIR}/src/comm/device)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shared}/formula.h ${shared}/kernel.h wait.h)
file(READ ${shared}/formula.h formula)
file(READ ${shared}/kernel.h kernel)
file(READ wait.h wait)
file(CONFIGURE OUTPUT kernel_text.h @ONLY
     CONTENT "#pragma once\n\ninline constexpr char kKernelText[] = R\"text(@formula@@kernel@)text\";
inline constexpr char kWaitText[] = R\"text(@wait@)text\";\n")
include_directories(${CMAKE_CURRENT_BINARY_DIR})

plait_add_module(accelerators accelerator.cpp gpu.cpp vendor_library.cpp vendors.cpp)

find_package(OpenCL QUIET)
if(OpenCL_FOUND)
  plait_add_module(opencl opencl.cpp)
  target_link_libraries(plait_opencl PRIVATE OpenCL::OpenCL)
  target_compile_definitions(plait_opencl PRIVATE CL_TARGET_OPENCL_VERSION=120)
endif()
