import java.time.Duration;
import org.flashattn.Attention;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.Tensor;
import org.flashattn.distributed.Group;
import org.flashattn.distributed.ShardInputs;
import org.flashattn.distributed.Sharding;
import org.flashattn.distributed.ThreadRanks;

/** Needs flashattn-distributed. Two ranks hold the values 1 and 3, and each prints their mean. */
public final class Ranks {
  public static void main(String[] args) {
    System.out.println(new ThreadRanks(2, Duration.ofMinutes(1)).run(Device.cpu(), Ranks::mean));
  }

  private static float mean(Group group) {
    Tensor zero = scalar(group, 0);
    ShardInputs inputs = ShardInputs.of(zero, zero, scalar(group, 1 + 2 * group.rank()));
    Sharding sharding = Sharding.contiguous(2, 2);
    return group.ring(Attention.full(), sharding).forward(inputs).output().toFloatArray()[0];
  }

  private static Tensor scalar(Group group, float value) {
    return group.stream().tensor(DataType.FP32, 1, 1, 1, 1).copyFrom(new float[] {value});
  }
}
