/** Stands for the API with the native libraries of the CPU back end. */
module org.flashattn.platform.cpu {
  requires transitive org.flashattn;
}
