# These tests load other people's libraries, so they are a program apart, which no sanitizer checks.
# Each folder's own CMakeLists.txt adds its stand-ins.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(plait_adaptor_tests ${sources})
target_include_directories(plait_adaptor_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(plait_adaptor_tests PRIVATE plait_comm GTest::gtest_main ${CMAKE_DL_LIBS})
target_precompile_headers(plait_adaptor_tests PRIVATE <gtest/gtest.h> <chrono> <thread>)
target_compile_options(plait_adaptor_tests PRIVATE -O0)
target_compile_definitions(plait_adaptor_tests PRIVATE PLAIT_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                                                       PLAIT_BUILD_DIR="${PROJECT_BINARY_DIR}")
set_target_properties(plait_adaptor_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
get_property(modules GLOBAL PROPERTY PLAIT_MODULES)
if(modules)
  add_dependencies(plait_adaptor_tests ${modules})
endif()
plait_batch_by_folder(plait_adaptor_tests)

file(GLOB rooms CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(room IN LISTS rooms)
  cmake_path(GET room PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
