/** Exact, memory-efficient attention on GPUs and CPUs. */
module org.flashattn {
  requires transitive org.bytedeco.javacpp;
  requires static com.google.gson;
  requires static org.bytedeco.cuda;

  exports org.flashattn;
  exports org.flashattn.cuda;
  exports org.flashattn.peer;
  exports org.flashattn.presets;

  uses org.flashattn.presets.NativeJar;
}
