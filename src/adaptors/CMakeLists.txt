# Each optional library adds a plugin, which plait_comm loads from beside itself on first use.
function(plait_add_module name)
  add_library(plait_${name} MODULE ${ARGN})
  target_link_libraries(plait_${name} PRIVATE plait_comm)
  target_link_options(plait_${name} PRIVATE LINKER:--no-undefined)
  set_target_properties(
    plait_${name}
    PROPERTIES PREFIX ""
               OUTPUT_NAME ${name}
               LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src/plait-adaptors
               INSTALL_RPATH "$ORIGIN/.."
               INSTALL_RPATH_USE_LINK_PATH ON
               CXX_VISIBILITY_PRESET hidden
               UNITY_BUILD ON
               UNITY_BUILD_BATCH_SIZE 0)
  set_property(GLOBAL APPEND PROPERTY PLAIT_MODULES plait_${name})
endfunction()

file(GLOB rooms CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(room IN LISTS rooms)
  cmake_path(GET room PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
