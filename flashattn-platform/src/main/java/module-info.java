/** Stands for the API with the native libraries of every back end. */
module org.flashattn.platform {
  requires transitive org.flashattn.platform.cpu;
}
