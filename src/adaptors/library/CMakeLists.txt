set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI 3 QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  plait_add_module(mpi mpi/mpi.cpp mpi/runtime.cpp)
  target_link_libraries(plait_mpi PRIVATE MPI::MPI_CXX ${CMAKE_DL_LIBS})
endif()

find_path(GLOO_INCLUDE_DIR gloo/allreduce.h)
find_library(GLOO_LIBRARY libgloo.so) # A static one may be unfit for a plugin.
if(GLOO_INCLUDE_DIR AND GLOO_LIBRARY)
  plait_add_module(gloo gloo/gloo.cpp gloo/mesh.cpp)
  target_include_directories(plait_gloo SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
  target_link_libraries(plait_gloo PRIVATE ${GLOO_LIBRARY})
endif()

plait_add_module(vendor-libraries vendor/device_library.cpp vendor/drop_in.cpp vendor/vendors.cpp)
target_link_libraries(plait_vendor-libraries PRIVATE ${CMAKE_DL_LIBS})
