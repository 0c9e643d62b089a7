target_sources(plait_train PRIVATE backend.cpp calls.cpp completions.cpp membership.cpp operand.cpp
                                   operation.cpp phase.cpp plan.cpp sparse.cpp window.cpp work.cpp)
