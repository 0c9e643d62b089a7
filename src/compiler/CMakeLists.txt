# The compiler is a library of its own, which the executor loads on first use.
target_sources(plait_train PRIVATE size.cpp)

# Nothing is cached, so that the next build finds an MLIR that was installed or named meanwhile.
foreach(root ${MLIR_ROOT} $ENV{MLIR_ROOT} /usr/lib/llvm-22 /usr/lib64/llvm22 /usr/lib/llvm22
             $ENV{CONDA_PREFIX})
  file(GLOB mlir_library ${root}/lib*/libMLIR.so.22.1)
  file(GLOB llvm_library ${root}/lib*/libLLVM.so.22.1)
  if(mlir_library AND llvm_library AND EXISTS ${root}/bin/mlir-tblgen
     AND EXISTS ${root}/include/mlir/IR/OpBase.td AND EXISTS ${root}/include/llvm/ADT)
    set(mlir ${root})
    break()
  endif()
endforeach()
if(NOT mlir)
  message(STATUS "Building without the fusion compiler: found no MLIR 22. Name it in MLIR_ROOT")
  return()
endif()

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
set(tables)
foreach(part dialect:dialect types:typedef attributes:attrdef ops:op)
  string(REPLACE : ";" part ${part})
  list(GET part 0 name)
  list(GET part 1 generator)
  add_custom_command(
    OUTPUT ${generated}/graph_${name}.h.inc ${generated}/graph_${name}.cpp.inc
    COMMAND ${mlir}/bin/mlir-tblgen graph/dialect.td -I ${mlir}/include --gen-${generator}-decls
            -o ${generated}/graph_${name}.h.inc
    COMMAND ${mlir}/bin/mlir-tblgen graph/dialect.td -I ${mlir}/include --gen-${generator}-defs
            -o ${generated}/graph_${name}.cpp.inc
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    DEPENDS graph/dialect.td)
  list(APPEND tables ${generated}/graph_${name}.h.inc)
endforeach()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX /plait_opt.cpp$)
add_library(plait_compiler SHARED ${sources} ${tables})
target_include_directories(plait_compiler SYSTEM PRIVATE ${mlir}/include ${generated})
target_link_libraries(plait_compiler PRIVATE plait_comm ${mlir_library} ${llvm_library})
target_link_options(plait_compiler PRIVATE LINKER:--no-undefined,-Bsymbolic-functions)
# Its time is spent inside MLIR and LLVM, whose headers take longer to read than all of its own code.
target_compile_options(plait_compiler PRIVATE -O1)
set_target_properties(plait_compiler PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_executable(plait-opt plait_opt.cpp)
target_link_libraries(plait-opt PRIVATE plait_compiler)
set_target_properties(plait_compiler plait-opt PROPERTIES INSTALL_RPATH "$ORIGIN"
                                                          INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS plait_compiler plait-opt LIBRARY DESTINATION plait RUNTIME DESTINATION plait)
