# cmake -S examples/comm -B build/examples -DCMAKE_PREFIX_PATH=...; docs/c-api.md gives the path.
cmake_minimum_required(VERSION 3.16)
project(plait_examples LANGUAGES C CXX)

if(NOT TARGET plait::comm)
  find_package(plait 0.1 REQUIRED)
endif()

add_executable(basics basics.c)
target_link_libraries(basics PRIVATE plait::comm)
set_target_properties(basics PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)

add_executable(overlap overlap.cpp)
target_link_libraries(overlap PRIVATE plait::comm)
set_target_properties(overlap PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)

add_executable(ring ring.cpp)
target_link_libraries(ring PRIVATE plait::comm)
set_target_properties(ring PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
