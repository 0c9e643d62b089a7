file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
target_sources(plait_comm PRIVATE ${sources})
# A fused multiply-add on one rank and not on another would change bits and choices.
target_compile_options(plait_comm PRIVATE -ffp-contract=off)
# g++ would clear a Task with `rep stos`, which takes a tenth of a small call's time to start.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(plait_comm PRIVATE -mstringop-strategy=libcall)
endif()
# The reductions are plain loops that rely on the vectoriser, which sanitizers defeat anyway.
if(NOT PLAIT_SANITIZE)
  set_source_files_properties(
    reduce.cpp TARGET_DIRECTORY plait_comm
    PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math" SKIP_PRECOMPILE_HEADERS ON)
endif()

# A device compiles the all-reduce kernel for itself, so the library holds it as one text.
set(text "#include \"comm/shots/prelude.h\"\n#include \"comm/shots/gpu.h\"\n")
while(text MATCHES "#include \"([^\"]+)\"")
  set(line "${CMAKE_MATCH_0}")
  file(GLOB part ${PROJECT_SOURCE_DIR}/include/${CMAKE_MATCH_1} ${PROJECT_SOURCE_DIR}/src/${CMAKE_MATCH_1})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${part})
  file(READ ${part} contents)
  string(REPLACE "${line}" "${contents}" text "${text}")
endwhile()
# Neither the system's headers nor the host's functions are of use there.
string(REGEX REPLACE "\n *(//|#include|#pragma GCC)[^\n]*" "" text "${text}")
string(REGEX REPLACE "\n(const )?[a-z0-9_]+\\*? plait_[a-z_]+\\([^;{]*;" "" text "${text}")
file(CONFIGURE OUTPUT shots_text.h @ONLY
     CONTENT "#pragma once\n\ninline constexpr char kShotsText[] = R\"text(@text@)text\";\n")
target_include_directories(plait_comm PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
