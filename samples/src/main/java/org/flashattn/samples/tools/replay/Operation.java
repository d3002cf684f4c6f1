package org.flashattn.samples.tools.replay;

import java.io.IOException;
import java.util.Map;
import java.util.function.Function;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** A value of the option {@code op}. Its constructor takes what it needs from a {@link Request}. */
interface Operation {
  /** Loads the inputs, queues the work, and returns the results by name. */
  Map<String, Tensor> run(DeviceStream stream) throws IOException;

  /** Returns the operation that a file asks for, if that uses everything in the file. */
  static Operation of(Request request) {
    Map<String, Function<Request, Operation>> operations =
        Map.of(
            "attention",
            AttentionOperation::new,
            "append",
            AppendOperation::new,
            "softmax",
            SoftmaxOperations::softmax,
            "softmax_extend",
            SoftmaxOperations::extend,
            "softmax_matmul",
            SoftmaxOperations::matmul,
            "merge",
            SoftmaxOperations::merge);
    String name = request.choice("op", operations.keySet()).orElse("attention");
    Operation operation = operations.get(name).apply(request);
    request.refuseLeftovers(name);
    return operation;
  }
}
