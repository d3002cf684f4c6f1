import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.lang.foreign.ValueLayout;
import java.util.Arrays;
import org.flashattn.AlreadyClosedException;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** A user's program for JDK 22 or later. */
public final class Segments {
  private Segments() {}

  public static void main(String[] args) {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Tensor tensor;
      try (Arena arena = Arena.ofShared()) {
        tensor = stream.wrap(arena.allocateFrom(ValueLayout.JAVA_FLOAT, 1, 3), DataType.FP32, 2);
        System.out.println("Open: " + Arrays.toString(tensor.toFloatArray()));
      }
      try {
        tensor.toFloatArray();
      } catch (AlreadyClosedException e) {
        System.out.println("Closed: " + e.getMessage());
      }
      try {
        stream.wrap(MemorySegment.ofArray(new float[2]), DataType.FP32, 2);
      } catch (IllegalArgumentException e) {
        System.out.println("Heap: " + e.getMessage());
      }
    }
  }
}
