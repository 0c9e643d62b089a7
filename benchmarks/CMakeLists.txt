# collectives.py builds its own copy against the MPI that it is given. This one is for the linter.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  add_executable(collectives collectives.cpp)
  target_link_libraries(collectives PRIVATE plait_comm MPI::MPI_CXX)
endif()

add_executable(dispatch EXCLUDE_FROM_ALL dispatch.cpp) # dispatch.py builds it.
target_link_libraries(dispatch PRIVATE plait_train)

add_executable(all_reduce_kernel EXCLUDE_FROM_ALL all_reduce_kernel.cpp)
target_link_libraries(all_reduce_kernel PRIVATE plait_comm)
