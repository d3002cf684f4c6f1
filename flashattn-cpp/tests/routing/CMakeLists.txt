# Which kernels each plug-in gives a call. Planning needs no GPU and no driver.
flashattn_test(routing SOURCES routing_test.cpp LIBRARIES ${CMAKE_DL_LIBS})
foreach(backend IN LISTS FLASHATTN_BACKENDS)
  list(APPEND plugins "{\"${backend}\", \"$<TARGET_FILE:flashattn_${backend}>\"}")
endforeach()
list(JOIN plugins , plugins)
target_compile_definitions(flashattn_routing_test PRIVATE "FA_PLUGINS=${plugins}")
