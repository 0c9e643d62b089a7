# cmake -S examples/plugins/network -B build/network -DCMAKE_PREFIX_PATH=...; docs/c-api.md gives
# the path. Then PLAIT_NET=build/network/libunix_network.so uses it.
cmake_minimum_required(VERSION 3.16)
project(unix_network LANGUAGES C)

if(NOT TARGET plait::comm)
  find_package(plait 0.1 REQUIRED)
endif()

# A plugin needs Plait's headers, and not its library.
add_library(unix_network MODULE unix_network.c)
target_include_directories(unix_network
                           PRIVATE $<TARGET_PROPERTY:plait::comm,INTERFACE_INCLUDE_DIRECTORIES>)
set_target_properties(unix_network PROPERTIES C_STANDARD 99 C_VISIBILITY_PRESET hidden)
