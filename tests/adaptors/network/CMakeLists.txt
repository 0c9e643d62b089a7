add_subdirectory(${PROJECT_SOURCE_DIR}/examples/plugins/network example)
add_dependencies(plait_adaptor_tests unix_network)
target_compile_definitions(plait_adaptor_tests
                           PRIVATE PLAIT_EXAMPLE_NETWORK="$<TARGET_FILE:unix_network>")

enable_language(C)
add_library(blank_network MODULE blank_network.c)
target_include_directories(blank_network PRIVATE ${PROJECT_SOURCE_DIR}/include)
set_target_properties(blank_network PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand-ins)
add_dependencies(plait_adaptor_tests blank_network)

if(TARGET plait_verbs)
  add_library(verbs_stand_in SHARED stand_in_verbs.cpp stand_in_nic.cpp)
  target_include_directories(verbs_stand_in SYSTEM PRIVATE ${VERBS_HEADERS})
  target_compile_options(verbs_stand_in PRIVATE -O0)
  target_link_libraries(verbs_stand_in PRIVATE Threads::Threads)
  target_link_options(verbs_stand_in PRIVATE
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/stand_in_verbs.map)
  set_target_properties(
    verbs_stand_in
    PROPERTIES OUTPUT_NAME ibverbs
               SOVERSION 1
               LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand-ins/verbs
               UNITY_BUILD ON)
  add_dependencies(plait_adaptor_tests verbs_stand_in)
endif()
