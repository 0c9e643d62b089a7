# A user's program, which test_nccl.py runs.
if(NOT PLAIT_NCCL_HEADER OR NOT PLAIT_CUDA_HEADERS)
  return()
endif()
file(READ ${PLAIT_NCCL_HEADER}/nccl.h header)
if(NOT header MATCHES "ncclCollConfig_v232")
  return() # Older than the one that `make test` fetches.
endif()

enable_language(C)
add_executable(nccl_program calls.c lifecycle.c ranks.c)
target_include_directories(nccl_program SYSTEM PRIVATE ${PLAIT_NCCL_HEADER} ${PLAIT_CUDA_HEADERS})
target_compile_definitions(nccl_program PRIVATE _GNU_SOURCE)
target_compile_options(nccl_program PRIVATE -O0 -w) # Nothing less quiets nccl_device in C.
target_link_libraries(nccl_program PRIVATE plait_nccl ${CMAKE_DL_LIBS} m)
# As in torch, an old-style RPATH leads to the real NCCL, for which the stand-in is here.
target_link_options(nccl_program PRIVATE LINKER:--disable-new-dtags,-rpath,$<TARGET_FILE_DIR:stand_in_nccl>)
set_target_properties(nccl_program PROPERTIES SKIP_BUILD_RPATH ON UNITY_BUILD ON
                                              RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(nccl_program stand_in_nccl plait_nccl_alias)
