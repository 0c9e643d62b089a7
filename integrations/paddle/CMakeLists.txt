# The plugin must match the user's Paddle, so the package holds its sources, and `plait paddle`
# builds them.
if(NOT PLAIT_TRAIN)
  return()
endif()
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
install(FILES ${sources} plugin.h DESTINATION plait/plait-paddle)
install(FILES ${PROJECT_SOURCE_DIR}/src/comm/api/part.h DESTINATION plait/plait-paddle/comm/api)

if(PLAIT_TESTS) # Never built: it tells `make lint` how to read them.
  set(release ${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
  set(headers ${PROJECT_SOURCE_DIR}/.venv/paddle/lib/python${release}/site-packages/paddle/include)
  add_library(plait_paddle OBJECT EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(plait_paddle PRIVATE plait_comm)
  target_include_directories(plait_paddle SYSTEM PRIVATE ${headers} ${headers}/third_party)
  target_compile_definitions(plait_paddle PRIVATE PADDLE_WITH_CUSTOM_DEVICE
                                                  PLAIT_IN_PLACE_OPERATORS="exp")
  set_target_properties(plait_paddle PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
