target_sources(plait_comm PRIVATE arena.cpp error.cpp file.cpp gaps.cpp json.cpp mappings.cpp
                                  origin.cpp settings.cpp shared_object.cpp)

if(PLAIT_TRAIN)
  find_path(XXHASH_INCLUDE_DIR xxhash.h)
  if(NOT XXHASH_INCLUDE_DIR)
    message(FATAL_ERROR "xxHash is missing. `make setup` installs it; on Debian and Ubuntu the "
                        "package is libxxhash-dev.")
  endif()
  target_sources(plait_comm PRIVATE checksum.cpp)
  target_include_directories(plait_comm SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
endif()
