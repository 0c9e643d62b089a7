# Installs the CMake package: plait::comm under a prefix, or with plait::train in the Python package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(PLAIT_TRAIN)
  # A wheel cannot hold a symbolic link, so the library has only the name of its SONAME.
  set(library plait NAMELINK_SKIP)
  set(headers plait/include)
  set(package plait/cmake)

  file(CONFIGURE OUTPUT _built.py CONTENT "TORCH_VERSION = \"${TORCH_VERSION}\"\n")
  install(FILES ${PROJECT_BINARY_DIR}/_built.py DESTINATION plait)
  install(TARGETS plait_train _C LIBRARY DESTINATION plait)
  # These two use more than the C API, so they need the very plait_comm that they were built with.
  # An old-style RPATH comes before LD_LIBRARY_PATH, which may lead to another.
  set_target_properties(plait_train _C PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")
  set_property(TARGET plait_train _C APPEND PROPERTY LINK_OPTIONS LINKER:--disable-new-dtags)
else()
  set(library ${CMAKE_INSTALL_LIBDIR})
  set(headers ${CMAKE_INSTALL_INCLUDEDIR})
  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/plait)
endif()

get_property(modules GLOBAL PROPERTY PLAIT_MODULES)
if(modules)
  list(GET library 0 folder)
  install(TARGETS ${modules} LIBRARY DESTINATION ${folder}/plait-adaptors)
endif()
install(TARGETS plait_comm EXPORT plait LIBRARY DESTINATION ${library} INCLUDES DESTINATION ${headers})
install(DIRECTORY include/plait DESTINATION ${headers})
install(EXPORT plait NAMESPACE plait:: FILE plaitTargets.cmake DESTINATION ${package})
configure_file(cmake/plaitConfig.cmake.in plaitConfig.cmake @ONLY)
write_basic_package_version_file(plaitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/plaitConfig.cmake ${PROJECT_BINARY_DIR}/plaitConfigVersion.cmake
        DESTINATION ${package})
