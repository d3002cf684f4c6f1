package org.flashattn.errors;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.paged;

import java.util.List;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Rotary;
import org.flashattn.Tensor;
import org.flashattn.fixtures.AppendRig;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;

/** What the host can see wrong in a call on a cache is refused by name, before anything runs. */
class BadCacheArgumentsTest {
  private static final Problem PAGED =
      decoding(1, paged(16, 40, 9)).heads(4, 2).cache(UINT8, Per.CHANNEL);

  @OnEveryDevice
  void pageTables(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, PAGED);
      for (Tensor table :
          List.of(stream.tensor(INT32, 2), stream.tensor(INT32, 3, 4), stream.tensor(FP32, 2, 4))) {
        refused(stream, rig.inputs.pageTable(table), "page_table");
      }
      refused(stream, AttentionInputs.of(rig.q, rig.k, rig.v).pageTable(rig.pageTable), "k_len");
      refused(stream, rig.inputs.keyOffsets(Rig.ints(stream, 0, 1, 2)), "cu_k");
      refused(stream, rig.inputsWith(rig.q, rig.k, rig.v.slice(0, 0, 2)), "v ");
      refused(stream, rig.inputsWith(rig.q, rig.k, rig.v.slice(1, 0, 8)), "v ");
      refused(stream, rig.inputsWith(rig.q, rig.k.slice(1, 0, 0), rig.v.slice(1, 0, 0)), "k ");
      rig.runAndVerify();
    }
  }

  @OnEveryDevice
  void typesScalesAndZeroPoints(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, PAGED);
      Tensor good = rig.keyQuantization.scale();
      for (Tensor bad :
          List.of(
              stream.tensor(FP32, 2, 64),
              stream.tensor(FP32, 1, 1, 3, 1),
              stream.tensor(FP32, 1, 1, 2, 32),
              stream.tensor(BF16, 1, 1, 1, 1))) {
        refused(stream, rig.inputs.keyQuantization(Quantization.of(bad)), "k_scale");
        refused(stream, rig.inputs.valueQuantization(Quantization.of(good, bad)), "v_zero");
      }
      refused(stream, rig.inputsWith(rig.q, stream.tensor(BF16, rig.k.shape()), rig.v), "k_scale");
      refused(stream, rig.inputsWith(rig.q, stream.tensor(UINT4X2, rig.k.shape()), rig.v), "128");
      refused(stream, rig.inputsWith(stream.tensor(UINT8, rig.q.shape()), rig.k, rig.v), "q ");
      rig.runAndVerify();
    }
  }

  @OnEveryDevice
  void softcapAlibiAndSinks(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, PAGED);
      for (double cap : new double[] {0, -1, Double.NaN, Double.POSITIVE_INFINITY}) {
        badArgument(() -> Attention.full().softcap(cap).forward(stream, rig.inputs), "softcap");
      }
      for (Tensor bad :
          List.of(stream.tensor(FP32, 2), stream.tensor(FP32, 1, 4), stream.tensor(BF16, 4))) {
        refused(stream, rig.inputs.alibi(bad), "alibi");
        refused(stream, rig.inputs.sinks(bad), "sinks");
      }
    }
  }

  @OnEveryDevice
  void appends(Target target) {
    try (DeviceStream stream = target.open()) {
      AppendRig append = new AppendRig(stream, PAGED);
      Rig rig = append.rig;
      AppendInputs inputs = append.inputs();
      Tensor table = stream.tensor(FP32, 100, 32);
      Append rotating = Append.rotary(Rotary.halves(table, table));
      for (int start : new int[] {-1, 1, Integer.MAX_VALUE}) {
        refused(
            stream,
            Append.rotary(Rotary.halves(table, table).start(start)),
            inputs,
            "rotary_start");
      }
      refused(stream, Append.rotary(Rotary.halves(table, table.slice(0, 0, 9))), inputs, "sin");
      refused(
          stream, Append.rotary(Rotary.halves(stream.tensor(BF16, 100, 32), table)), inputs, "cos");
      refused(stream, rotating, inputs.positions(stream.tensor(INT32, 2, 2)), "positions");
      refused(stream, rotating, inputs.queries(rig.q.slice(3, 0, 32)), "q ");
      refused(stream, rotating, inputs.newKeyLengths(stream.tensor(INT32, 3)), "new_k_len");
      refused(stream, rotating, inputs.newKeyLengths(append.lengths), "new_k_len");
      refused(stream, rotating.dynamicScales(), inputs, "k_scale");

      Tensor fresh = stream.tensor(BF16, 2, 1, 2, 64);
      Tensor shared = rig.k.slice(0, 0, 1).broadcast(rig.k.shape());
      for (Tensor[] tensors :
          new Tensor[][] {
            {fresh.slice(2, 0, 1), fresh, rig.k, rig.v},
            {fresh.slice(3, 0, 32), fresh, rig.k, rig.v},
            {stream.tensor(INT8, fresh.shape()), fresh, rig.k, rig.v},
            {fresh, fresh, rig.k, rig.k},
            {fresh, fresh, shared, rig.v}
          }) {
        AppendInputs bad =
            AppendInputs.of(tensors[0], tensors[1], tensors[2], tensors[3], append.lengths);
        refused(stream, Append.plain(), bad.pageTable(rig.pageTable), "k");
      }
      rig.runAndVerify();
      append.runAndVerify();
    }
  }

  private static void refused(DeviceStream stream, AttentionInputs inputs, String name) {
    badArgument(() -> Attention.full().explain(stream, inputs), name);
  }

  private static void refused(
      DeviceStream stream, Append append, AppendInputs inputs, String name) {
    badArgument(() -> append.prepare(stream, inputs), name);
  }
}
