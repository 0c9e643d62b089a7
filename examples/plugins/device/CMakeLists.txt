# cmake -S examples/plugins/device -B build/device -DCMAKE_PREFIX_PATH=...; docs/c-api.md gives the path.
cmake_minimum_required(VERSION 3.16)
project(plait_example_device LANGUAGES C)

if(NOT TARGET plait::comm)
  find_package(plait 0.1 REQUIRED)
endif()

# A plugin needs Plait's headers, but not its library.
add_library(example_device MODULE device.c)
target_include_directories(example_device
                           PRIVATE $<TARGET_PROPERTY:plait::comm,INTERFACE_INCLUDE_DIRECTORIES>)
set_target_properties(example_device PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
