/** A user's program, which names no jar of native libraries. */
module com.example {
  requires org.flashattn;
}
