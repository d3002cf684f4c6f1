package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.E5M2;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.MLA656;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.cache.OneLayer.repeated;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.List;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.KvCacheBuilder;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.fixtures.AppendRig;
import org.flashattn.fixtures.AppendRig.Pairing;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload.Input;
import org.junit.jupiter.api.Tag;

/** An append never makes a number of a NaN or an infinity. */
@Tag("kernels")
class NonFiniteAppendTest {
  private static final float[] NON_FINITE = {
    Float.NaN, Float.POSITIVE_INFINITY, Float.NEGATIVE_INFINITY
  };
  private static final int PROMPT = 150;
  private static final int SPOILT = 70;

  /** One channel of the middle sequence's last token is at fault. Spare rows hold NaN as ever. */
  @OnEveryTarget
  void anIntegerCacheLeavesThatSequenceOut(Target target) {
    int turn = 0;
    for (DataType type : List.of(INT8, UINT8, UINT4X2)) {
      for (boolean dynamic : new boolean[] {false, true}) {
        for (String name : List.of("k_new", "v_new")) {
          Problem problem =
              turn % 4 < 2 == (type == UINT8)
                  ? new Problem(ragged(1, 40, 3).withSpare(2), paged(16, 16, 45, 66))
                  : Problem.decoding(3, padded(0, 3, 50, 9));
          problem.heads(4, 2).cache(type, dynamic ? Per.TOKEN : Per.CHANNEL);
          try (DeviceStream stream = target.open()) {
            AppendRig append = new AppendRig(stream, problem).rotate(Pairing.HALVES, 0, 16);
            Input fresh = name.equals("k_new") ? append.newKeys : append.newValues;
            int last = problem.queries.lengths()[1] - 1;
            fresh.data[fresh.at(1, last, 1) + 63] = NON_FINITE[turn++ % 3];
            (dynamic ? append.dynamicScales() : append).runAndVerifyRefusal(1, name);
          }
        }
      }
    }
  }

  @OnEveryTarget
  void onlyAnIntegerCacheNeedsAWorkspace(Target target) {
    try (DeviceStream stream = target.open()) {
      for (DataType type : CacheFormat.TYPES) {
        CacheFormat format = CacheFormat.of(type, Per.HEAD);
        Problem problem = Problem.decoding(3, padded(0, 3, 50)).cache(format, format);
        assertThat(new AppendRig(stream, problem).prepare().plan().workspaceBytes())
            .as("%s", type)
            .isEqualTo(CacheFormat.holdsIntegers(type) ? 4L * 2 * 3 : 0);
      }
    }
  }

  @OnEveryTarget
  void fp8KeepsNaNForPromptsAndDecoding(Target target) {
    int turn = 0;
    for (DataType type : List.of(E4M3, E5M2)) {
      for (boolean dynamic : new boolean[] {false, true}) {
        for (boolean inKeys : new boolean[] {false, true}) {
          try (DeviceStream stream = target.open()) {
            KvCacheBuilder builder = builder(stream, type, 128);
            builder = dynamic ? builder : builder.quantization(0, half(stream), half(stream));
            spoil(stream, builder.build(), 128, inKeys, 5, NON_FINITE[turn++ % 3]);
          }
        }
      }
    }
  }

  /** Channel 5 is of the value too, and 570 only of the key, which MLA656 keeps as bf16. */
  @OnEveryTarget
  void aLatentCacheKeepsNaN(Target target) {
    int turn = 0;
    for (String form : List.of("mla656", "fixed", "dynamic")) {
      for (int channel : new int[] {5, 570}) {
        try (DeviceStream stream = target.open()) {
          KvCacheBuilder builder = builder(stream, form.equals("mla656") ? MLA656 : E4M3, 576);
          builder = form.equals("fixed") ? builder.quantization(0, half(stream)) : builder;
          float bad = NON_FINITE[++turn % 3];
          spoil(stream, builder.latent(512).build(), 576, true, channel, bad);
        }
      }
    }
  }

  /**
   * Gives one channel of a prompt's token a bad number, beside a sequence of good ones. The rows
   * before a bad value are not checked: a kernel may multiply it by their weight of 0.
   */
  private static void spoil(
      DeviceStream stream, KvCache cache, int size, boolean inKeys, int channel, float bad) {
    OneLayer layer = new OneLayer(stream, cache.newBatch(2, 2 * PROMPT, 200), 0, size, size == 576);
    List<Sequence> both = List.of(cache.add(), cache.add());
    layer.batch().extend(both, PROMPT, PROMPT);
    Tensor good = layer.rows(repeated(1, 2 * PROMPT));
    Tensor spoilt = layer.rows(repeated(1, 2 * PROMPT));
    spoilt.select(0, SPOILT).select(1, channel).copyFrom(new float[] {bad});
    layer.append(inKeys ? spoilt : good, inKeys ? good : spoilt);

    float[] prompt = attend(layer, 2 * PROMPT);
    String context = "%s in channel %s of %s".formatted(bad, channel, inKeys ? "k" : "v");
    for (int row = SPOILT; row < 2 * PROMPT; row++) {
      if (row < PROMPT) {
        assertThat(prompt[row]).as("row %s, with %s", row, context).isNaN();
      } else {
        assertThat(prompt[row]).as("row %s, with %s", row, context).isCloseTo(1, within(0.01f));
      }
    }
    layer.batch().extend(both, 1, 1);
    layer.append(1, 1);
    float[] decoded = attend(layer, 2);
    assertThat(decoded[0]).as("decoding, with %s", context).isNaN();
    assertThat(decoded[1]).as("decoding, beside %s", context).isCloseTo(1, within(0.01f));
  }

  /** Channel 5 of each row's output. */
  private static float[] attend(OneLayer layer, int queries) {
    Tensor q = layer.rows(repeated(-0.125f, queries));
    AttentionInputs inputs = layer.batch().attentionInputs(0, q);
    return Attention.causal().forward(layer.stream(), inputs).output().select(2, 5).toFloatArray();
  }

  private static Quantization half(DeviceStream stream) {
    return Quantization.of(stream.tensor(FP32, 1, 1, 1, 1).copyFrom(new float[] {0.5f}));
  }

  private static KvCacheBuilder builder(DeviceStream stream, DataType type, int size) {
    return KvCache.builder(stream).layers(1).heads(1).headSize(size).type(type).pages(20);
  }
}
