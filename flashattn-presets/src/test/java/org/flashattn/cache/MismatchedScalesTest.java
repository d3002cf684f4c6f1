package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.withinPercentage;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.E5M2;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.fixtures.Expect.badArgument;

import java.util.List;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCacheBuilder;
import org.flashattn.Quantization;
import org.flashattn.Quantizer;
import org.flashattn.QuantizerInputs;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Scales that do not suit their cache, or are missing, are refused; the defaults are right. */
@Tag("kernels")
class MismatchedScalesTest {
  @AutoClose private final DeviceStream cpu = Device.cpu().newStream();

  private final Tensor x = cpu.tensor(BF16, 1, 64, 1, 8).copyFrom(Numbers.counting(512));
  private final Tensor empty = Rig.ints(cpu, 0);

  @Test
  void scalesThatWereCalibratedForAnotherType() {
    for (DataType fitted : CacheFormat.TYPES) {
      Quantization wrong = Quantization.calibrate(cpu, fitted, x);
      for (DataType type : CacheFormat.TYPES.stream().filter(it -> it != fitted).toList()) {
        Quantization right = Quantization.calibrate(cpu, type, x);
        String cause = "scale was fitted to %s; expected one for %s".formatted(fitted, type);
        badArgument(builder(cpu, type).quantization(0, wrong, right)::build, "key " + cause);
        badArgument(builder(cpu, type).quantization(0, right, wrong)::build, "value " + cause);
        badArgument(() -> appendInputs(type).keyQuantization(wrong), "k_" + cause);
        badArgument(() -> appendInputs(type).valueQuantization(wrong), "v_" + cause);
        badArgument(() -> attentionInputs(type).keyQuantization(wrong), "k_" + cause);
        badArgument(() -> attentionInputs(type).valueQuantization(wrong), "v_" + cause);
      }
    }
  }

  @Test
  void scalesThatAQuantizerMadeForAnotherType() {
    Quantization scales =
        Quantizer.perTensor(INT8).quantize(cpu, QuantizerInputs.of(x)).quantization();
    AttentionInputs inputs = AttentionInputs.of(cache(E4M3), cache(E4M3), cache(E4M3));
    badArgument(() -> inputs.queryQuantization(scales), "q_scale was fitted to INT8");
    badArgument(() -> inputs.keyQuantization(scales), "k_scale was fitted to INT8");
  }

  @Test
  void scalesForOnlySomeLayers() {
    for (DataType type : CacheFormat.TYPES) {
      Quantization fit = Quantization.calibrate(cpu, type, x);
      badArgument(builder(cpu, type).layers(2).quantization(0, fit, fit)::build, "layer 1 has no");
      badArgument(
          builder(cpu, type).layers(2).latent(4).quantization(1, fit)::build, "layer 0 has no");
    }
  }

  @Test
  void anIntegerCacheWithoutScales() {
    for (DataType type : List.of(INT8, UINT8, UINT4X2)) {
      Quantization fit = Quantization.calibrate(cpu, type, x);
      AttentionInputs read = attentionInputs(type);
      AppendInputs write = appendInputs(type);
      String keys = "k_scale is missing";
      String values = "v_scale is missing";
      badArgument(() -> Attention.full().forward(cpu, read.valueQuantization(fit)), keys);
      badArgument(() -> Attention.full().forward(cpu, read.keyQuantization(fit)), values);
      badArgument(
          () -> Attention.full().forward(cpu, AttentionInputs.latent(x, cache(type), 4)), keys);
      badArgument(() -> Append.plain().run(cpu, write.valueQuantization(fit)), keys);
      badArgument(() -> Append.plain().run(cpu, write.keyQuantization(fit)), values);
      badArgument(() -> BlockSelection.moba(64, 2).summarize(cpu, read), keys);
      badArgument(builder(cpu, type)::build, "layer 0 has no quantization");
    }
  }

  @Test
  void unsignedDynamicScalesWithoutAZeroPoint() {
    Append append = Append.plain().dynamicScales();
    Tensor zero = cpu.tensor(FP32, 1, 1, 1, 1).copyFrom(new float[] {8});
    Quantization with = Quantization.of(cpu.tensor(FP32, 1, 64, 1, 1), zero);
    Quantization without = Quantization.of(cpu.tensor(FP32, 1, 64, 1, 1));
    for (DataType type : List.of(UINT8, UINT4X2)) {
      AppendInputs inputs = appendInputs(type);
      badArgument(
          () -> append.run(cpu, inputs.keyQuantization(without).valueQuantization(with)),
          "k_zero is missing");
      badArgument(
          () -> append.run(cpu, inputs.keyQuantization(with).valueQuantization(without)),
          "v_zero is missing");
    }
  }

  /** A token's largest channel is stored exactly, so only bf16 rounds it. */
  @OnEveryDevice
  void anFp8CacheKeepsSmallAndLargeNumbersByDefault(Target target) {
    for (DataType type : List.of(E4M3, E5M2)) {
      for (int size : new int[] {128, 576}) {
        try (DeviceStream stream = target.open()) {
          KvCacheBuilder builder = builder(stream, type).headSize(size);
          KvCache cache = (size == 576 ? builder.latent(512) : builder).build();
          OneLayer layer = new OneLayer(stream, cache.newBatch(1, 1, 1), 0, size, size == 576);
          for (float value : new float[] {1e-6f, -1e-3f, 1e3f, -1e6f}) {
            layer.extend(cache.add(), 1).append(value);
            assertThat(layer.means(1)[0]).as("%s", type).isCloseTo(value, withinPercentage(1));
          }
        }
      }
    }
  }

  @OnEveryCudaGpu
  void thatDefaultKeepsTheTunedKernels(Target target) {
    try (DeviceStream stream = target.open()) {
      for (DataType type : List.of(E4M3, E5M2)) {
        KvCache cache = builder(stream, type).headSize(128).build();
        OneLayer layer = new OneLayer(stream, cache.newBatch(2, 500, 500), 0, 128, false);
        for (int queries : new int[] {2, 500}) {
          assertThat(Attention.causal().explain(stream, layer.inputs(queries)).fallbackReason())
              .isEmpty();
        }
      }
    }
  }

  private AppendInputs appendInputs(DataType type) {
    return AppendInputs.of(x, x, cache(type), cache(type), empty);
  }

  private AttentionInputs attentionInputs(DataType type) {
    return AttentionInputs.of(x, cache(type), cache(type));
  }

  private Tensor cache(DataType type) {
    return cpu.tensor(type, 1, 64, 1, CacheFormat.elements(type, 8));
  }

  private static KvCacheBuilder builder(DeviceStream stream, DataType type) {
    return KvCache.builder(stream).layers(1).heads(1).headSize(8).type(type).pages(4);
  }
}
