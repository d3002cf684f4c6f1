package org.flashattn;

/**
 * One of the kernels in a {@link Plan}. Which kernel a call takes may change with any release.
 *
 * @param kind what it does
 * @param instructions what it multiplies with
 */
public record KernelId(Kind kind, Instructions instructions) {
  // Both enums are in the order of their constants in flashattn.h, which count from 1.
  static KernelId of(int kind, int instructions) {
    return new KernelId(Kind.values()[kind - 1], Instructions.values()[instructions - 1]);
  }

  /** What a kernel does. */
  public enum Kind {
    /**
     * Attention in tiles of queries. On a GPU, with {@link Instructions#VECTOR}, it is the general
     * kernel.
     */
    FORWARD,
    /**
     * Attention of few queries, with the keys split over the device. Beside another kernel of
     * attention, it takes only the sequences that have few queries.
     */
    DECODE,
    /** Attention over a latent cache. */
    LATENT,
    /**
     * Attention with both products in 8 bits. Under a {@link Precision} it follows {@link
     * #QUANTIZE}.
     */
    EIGHT_BIT,
    /** Attention over lists of blocks, with the queries regrouped by block. */
    REGROUPED_FORWARD,
    /** Writes the probabilities, after the kernels of attention. */
    PROBS,
    /** Gradients. On a GPU, with {@link Instructions#VECTOR}, it is the general kernel. */
    BACKWARD,
    /** The gradients of {@link #REGROUPED_FORWARD}. */
    REGROUPED_BACKWARD,
    /** Writes new tokens to a cache. */
    APPEND,
    /** Turns numbers into 8-bit codes and scales. */
    QUANTIZE,
    /** Averages blocks of keys. */
    SUMMARIZE,
    /** Chooses blocks of keys. */
    SELECT,
    /** The softmax of rows. */
    SOFTMAX,
    /** The product of a softmax with values. */
    SOFTMAX_MATMUL,
    /** Joins the results of attention over parts of the keys. */
    MERGE,
    /**
     * Attention in tall tiles whose rows are queries times the heads of a group, with the keys
     * split over the device. Beside {@link #FORWARD}, it takes the sequences that have fewer
     * queries.
     */
    CHUNK,
    /** Copies a cache, or a tensor that the next kernel cannot read, into the workspace. */
    GATHER,
    /** Reads the mask, the bias or the ranges once, to find the tiles that can be skipped. */
    SURVEY
  }

  /** What a kernel multiplies with. */
  public enum Instructions {
    /** No matrix instructions: a CPU's vector units, or a GPU's ordinary ones. */
    VECTOR,
    /** NVIDIA's tensor cores, a warp at a time. */
    MMA_SYNC,
    /** Hopper's tensor cores, a warpgroup at a time. */
    WGMMA,
    /** AMD's matrix cores. */
    MFMA
  }
}
