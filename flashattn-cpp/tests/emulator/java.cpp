// Graphs for the Java tests, which have no bindings of HIP. Each function is a static native method
// of the fixture EmulatedGraph, and gives 0 or false if HIP refuses.
#include "tests/emulator/graphs.h"

#define FA_JAVA_METHOD(type, name, ...)                  \
  extern "C" __attribute__((visibility("default"))) type \
  Java_org_flashattn_fixtures_EmulatedGraph_##name(void* /*jni*/, void* /*of*/, __VA_ARGS__)

namespace hip = flashattn::hip;

FA_JAVA_METHOD(bool, beginCapture, void* stream) {
  return hip::hipStreamBeginCapture(stream, 0) == hip::kSuccess;
}

FA_JAVA_METHOD(void*, endCapture, void* stream) {
  void* graph = nullptr;
  void* executable = nullptr;
  if (hip::hipStreamEndCapture(stream, &graph) != hip::kSuccess) return nullptr;
  hip::hipGraphInstantiateWithFlags(&executable, graph, 0);
  hip::hipGraphDestroy(graph);
  return executable;
}

FA_JAVA_METHOD(bool, launchOn, void* executable, void* stream) {
  return hip::hipGraphLaunch(executable, stream) == hip::kSuccess;
}

FA_JAVA_METHOD(bool, destroy, void* executable) {
  return hip::hipGraphExecDestroy(executable) == hip::kSuccess;
}
