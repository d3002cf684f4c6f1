package org.flashattn.tensors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;

import java.util.List;
import java.util.SplittableRandom;
import java.util.function.UnaryOperator;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;

/** Adding one tensor to another. */
class AddTest {
  private static final List<DataType> TYPES = List.of(FP32, FP16, BF16);
  private static final List<UnaryOperator<Tensor>> VIEWS =
      List.of(
          whole -> whole,
          whole -> whole.slice(1, 8, 40),
          whole -> whole.slice(1, 3, 38),
          whole -> whole.transpose(0, 1));

  private final SplittableRandom random = new SplittableRandom(1);

  /** The numbers are small integers, whose sums every type holds exactly. */
  @OnEveryDevice
  void addsInEveryTypeAndLayout(Target target) {
    try (DeviceStream stream = target.open()) {
      for (DataType sumType : TYPES) {
        for (DataType termType : TYPES) {
          for (UnaryOperator<Tensor> view : VIEWS) {
            Tensor sum = view.apply(integers(stream, sumType));
            Tensor term = view.apply(integers(stream, termType));
            float[] expected = sum.toFloatArray();
            float[] terms = term.toFloatArray();
            for (int i = 0; i < expected.length; i++) {
              expected[i] += terms[i];
            }
            assertThat(sum.add(term).toFloatArray()).as("%s + %s", sum, term).isEqualTo(expected);
          }
        }
      }
    }
  }

  @OnEveryDevice
  void refusesOtherShapesTypesAndOverlaps(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor sum = stream.tensor(FP32, 4, 4);
      assertThatIllegalArgumentException()
          .isThrownBy(() -> sum.add(stream.tensor(FP32, 4)))
          .withMessageContaining("that of the sum");
      assertThatIllegalArgumentException()
          .isThrownBy(() -> sum.add(stream.tensor(INT32, 4, 4)))
          .withMessageContaining("the term has type int32");
      assertThatIllegalArgumentException()
          .isThrownBy(() -> sum.add(sum.transpose(0, 1)))
          .withMessageContaining("overlaps");
    }
  }

  private Tensor integers(DeviceStream stream, DataType type) {
    float[] values = new float[37 * 48];
    for (int i = 0; i < values.length; i++) {
      values[i] = random.nextInt(-100, 100);
    }
    return stream.tensor(type, 37, 48).copyFrom(values);
  }
}
