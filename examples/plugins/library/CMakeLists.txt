# cmake -S examples/plugins/library -B build/library -DCMAKE_PREFIX_PATH=...; docs/c-api.md gives
# the path.
cmake_minimum_required(VERSION 3.16)
project(plait_library_example LANGUAGES C)

if(NOT TARGET plait::comm)
  find_package(plait 0.1 REQUIRED)
endif()

# A plugin needs only Plait's headers.
add_library(sockets MODULE sockets.c)
target_include_directories(sockets PRIVATE $<TARGET_PROPERTY:plait::comm,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(sockets PRIVATE _GNU_SOURCE)
set_target_properties(sockets PROPERTIES PREFIX "" C_STANDARD 99 C_VISIBILITY_PRESET hidden)
