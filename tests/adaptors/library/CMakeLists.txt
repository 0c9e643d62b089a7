# Stand-ins for the vendors' libraries: stand-ins/<adaptor>/lib<file>.so, each over that of its
# device's runtime.
enable_language(C)
set(CMAKE_C_STANDARD 11)
include_directories(${PROJECT_SOURCE_DIR}/tests)
add_compile_definitions(_GNU_SOURCE)

add_library(stand_in_clique OBJECT arithmetic.c clique.c)
set_target_properties(stand_in_clique PROPERTIES UNITY_BUILD ON)
target_compile_options(stand_in_clique PRIVATE -O1)

function(plait_add_library_stand_in adaptor file device source)
  plait_add_stand_in(${adaptor} ${adaptor} ${file} ${source} $<TARGET_OBJECTS:stand_in_clique>)
  target_link_libraries(stand_in_${adaptor} PRIVATE stand_in_${device})
  target_compile_definitions(stand_in_${adaptor} PRIVATE IS_${adaptor} ${ARGN})
endfunction()

set(adaptors nccl  rccl  ixccl duccl mccl  musaccl eccl  tccl)
set(files    nccl  rccl  nccl  nccl  mccl  mccl    eccl  tccl)
set(prefixes nccl  nccl  nccl  nccl  mccl  mccl    eccl  tccl)
set(versions 22902 21800 21400 21400 21600 21100   100   100)
set(devices  cuda  hip   cuda  cuda  maca  musa    tops  tx)
set(runtimes cuda  hip   cuda  cuda  mc    musa    tops  tx)
foreach(adaptor file prefix version device runtime IN ZIP_LISTS adaptors files prefixes versions
        devices runtimes)
  string(TOUPPER ${prefix} settings)
  plait_add_library_stand_in(${adaptor} ${file} ${device} nccl.c PREFIX=${prefix} VERSION=${version}
                             RUNTIME=${runtime} SETTINGS="${settings}")
endforeach()
set_target_properties(stand_in_nccl PROPERTIES SOVERSION 2 LINK_OPTIONS "") # Not -Bsymbolic.
plait_add_library_stand_in(cncl cncl cnrt cncl.c)
plait_add_library_stand_in(hccl hccl ascend hccl.c)
plait_add_library_stand_in(xccl bkcl cuda xccl.c RUNTIME=cuda)

# `make test` fetches the header, with nccl_device.h beside it.
find_path(PLAIT_NCCL_HEADER nccl.h HINTS ${PROJECT_SOURCE_DIR}/.venv/nvidia/nccl ${TORCH_ROOT}/../nvidia/nccl
                                         ${PLAIT_CUDA_HEADERS}/.. PATH_SUFFIXES include)
if(PLAIT_NCCL_HEADER AND PLAIT_CUDA_HEADERS)
  target_include_directories(stand_in_nccl SYSTEM PRIVATE ${PLAIT_NCCL_HEADER} ${PLAIT_CUDA_HEADERS})
  target_compile_definitions(stand_in_nccl PRIVATE HAS_HEADER)
endif()

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/plugins/library example)
add_dependencies(plait_adaptor_tests sockets)

find_program(PLAIT_OMPI_INFO ompi_info)
if(PLAIT_OMPI_INFO AND MPIEXEC_EXECUTABLE)
  set(mpirun ${MPIEXEC_EXECUTABLE})
endif()
find_library(PLAIT_LIBTORCH torch_cpu HINTS ${TORCH_ROOT}/lib)
target_compile_definitions(plait_adaptor_tests PRIVATE PLAIT_OPEN_MPIRUN="${mpirun}"
                                                       PLAIT_LIBTORCH="${PLAIT_LIBTORCH}")
