package org.flashattn.samples.batching;

import org.flashattn.Device;

/** The sizes of the model and of its traffic. */
record Workload(
    int layers, int queryHeads, int keyHeads, int headSize, int maxPrompt, int maxAnswer) {

  /** On a GPU, the heads of an 8-billion-parameter model. */
  static Workload suiting(Device device) {
    return device.isCpu()
        ? new Workload(2, 8, 2, 64, 128, 64)
        : new Workload(8, 32, 8, 128, 1024, 512);
  }

  /** A token's heads lie side by side, as a fused projection leaves them: q, then k, then v. */
  int packedHeads() {
    return firstValueHead() + keyHeads;
  }

  int firstValueHead() {
    return queryHeads + keyHeads;
  }

  int maxLength() {
    return maxPrompt + maxAnswer;
  }
}
