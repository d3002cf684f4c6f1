package org.flashattn.samples.batching;

import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.util.List;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCacheBuilder;
import org.junit.jupiter.api.Test;

class CheckerTest {
  @Test
  void noticesOneWrongToken() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      SyntheticModel model = new SyntheticModel(stream, new Workload(1, 2, 1, 16, 8, 1), 32);
      KvCacheBuilder builder = KvCache.builder(stream).layers(1).heads(1).headSize(16).pages(1);
      KvCache cache = builder.type(SyntheticModel.TYPE).build();
      Step step = new Step(stream, model, cache, 1, 8);
      Request request = new Request(cache.add(), new int[8]);
      step.load(List.of(request), 8, 0);
      step.run();
      Checker checker = new Checker(model);
      checker.check(step, 7, request, 7);

      request.tokens()[3] = 20;
      assertThatIllegalStateException()
          .isThrownBy(() -> checker.check(step, 7, request, 7))
          .withMessageContaining("wrong result: position 7");
    }
  }
}
