package org.flashattn.forward;

import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.fixtures.BatchInvariance.compare;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** In the batch-invariant mode, a sequence has the same bits alone as among others. */
@Tag("kernels")
class BatchInvarianceTest {
  private static final int PAGE = 16;
  private static final Side KEYS = paged(PAGE, 5000, 300, 1, 1100, 130, 2049);

  @OnEveryDevice
  void decodingSequences(Target target) {
    compare(target, decoding(1, KEYS).heads(4, 1));
    compare(target, decoding(3, KEYS).heads(2, 1).type(FP16).left(1500).sinks(1, 2));
    compare(target, decoding(1, KEYS).heads(4, 1).cache(UINT4X2, Per.CHANNEL));
    compare(target, decoding(1, KEYS).heads(2, 1).type(FP32).size(20));
  }

  @OnEveryDevice
  void mixedBatches(Target target) {
    Side queries = ragged(1, 200, 1, 4, 17, 1);
    compare(target, new Problem(queries, KEYS).heads(4, 1).causal());
    compare(target, new Problem(queries, KEYS).heads(4, 1).causal().cache(E4M3, Per.TOKEN));
  }

  @OnEveryCudaGpu
  void wideHeads(Target target) {
    Side queries = ragged(1, 200, 1, 4, 17, 1);
    compare(
        target, new Problem(queries, KEYS).heads(32, 2).size(264).causal().thinning(61).tuned());
  }

  @OnEveryDevice
  void latentCaches(Target target) {
    Side keys = paged(PAGE, 700, 1, 130);
    compare(target, Latent.decoding(16, 1, keys).tuned());
    compare(target, Latent.decoding(64, 1, keys).cache(Latent.MLA656).thinning(3).tuned());
    compare(target, Latent.of(new Problem(ragged(1, 1, 9), keys), 8).causal().cache(Latent.FP8));
    Indices indices = Indices.of(300, Indices.Pattern.SCATTERED);
    compare(target, Latent.listing(32, 1, keys, indices).type(FP16).tuned());
  }

  @OnEveryDevice
  void longLatentSequences(Target target) {
    compare(target, Latent.decoding(64, 1, KEYS).thinning(7).tuned());
  }
}
