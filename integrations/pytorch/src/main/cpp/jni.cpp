// The native methods of org.flashattn.pytorch.Native. Python loads the same library without a JVM.
#include <jni.h>

#include "flashattn_torch.h"

extern "C" {

JNIEXPORT jint JNICALL Java_org_flashattn_pytorch_Native_libraries(JNIEnv*, jclass) {
  return flashattn_torch_libraries();
}

JNIEXPORT jstring JNICALL Java_org_flashattn_pytorch_Native_install(JNIEnv* env, jclass,
                                                                    jboolean cuda) {
  flashattn_error error;
  if (flashattn_torch_install(cuda, &error) == FLASHATTN_OK) return nullptr;
  return env->NewStringUTF(error.message);
}

JNIEXPORT void JNICALL Java_org_flashattn_pytorch_Native_uninstall(JNIEnv*, jclass) {
  flashattn_torch_uninstall();
}

JNIEXPORT jlong JNICALL Java_org_flashattn_pytorch_Native_calls(JNIEnv*, jclass) {
  return static_cast<jlong>(flashattn_torch_calls());
}

JNIEXPORT jstring JNICALL Java_org_flashattn_pytorch_Native_reason(JNIEnv* env, jclass,
                                                                   jint index) {
  const char* reason = flashattn_torch_passed_on(index, nullptr);
  return reason == nullptr ? nullptr : env->NewStringUTF(reason);
}

JNIEXPORT jlong JNICALL Java_org_flashattn_pytorch_Native_passedOn(JNIEnv*, jclass, jint index) {
  uint64_t calls = 0;
  flashattn_torch_passed_on(index, &calls);
  return static_cast<jlong>(calls);
}

}  // extern "C"
