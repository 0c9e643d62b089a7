# The drop-in libnccl.so.2. It has a folder to itself, so that only a program that asks finds it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(plait_nccl SHARED ${sources} ${PROJECT_SOURCE_DIR}/src/adaptors/device/vendor_library.cpp)
target_include_directories(plait_nccl PRIVATE ..)
target_link_libraries(plait_nccl PRIVATE plait_comm ${CMAKE_DL_LIBS})
# It needs the very plait_comm that it was built with, and an old-style RPATH comes first.
target_link_options(plait_nccl PRIVATE LINKER:--no-undefined,--disable-new-dtags,-Bsymbolic-functions
                                       LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(plait_nccl PROPERTIES SUFFIX .so.2 INSTALL_RPATH "$ORIGIN/.." UNITY_BUILD ON
                                            UNITY_BUILD_BATCH_SIZE 0
                                            LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# For programs that open libnccl.so. A wheel cannot hold a link, so this empty library stands for one.
file(CONFIGURE OUTPUT alias.cpp CONTENT "")
add_library(plait_nccl_alias SHARED ${CMAKE_CURRENT_BINARY_DIR}/alias.cpp)
target_link_libraries(plait_nccl_alias PRIVATE plait_nccl)
target_link_options(plait_nccl_alias PRIVATE LINKER:--no-as-needed,--disable-new-dtags)
set_target_properties(plait_nccl_alias PROPERTIES INSTALL_RPATH "$ORIGIN")

set_target_properties(plait_nccl plait_nccl_alias
                      PROPERTIES OUTPUT_NAME nccl LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src/plait-nccl)
include(GNUInstallDirs)
set(folder ${CMAKE_INSTALL_LIBDIR})
if(PLAIT_TRAIN)
  set(folder plait)
endif()
install(TARGETS plait_nccl plait_nccl_alias LIBRARY DESTINATION ${folder}/plait-nccl)
