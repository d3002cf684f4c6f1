package org.flashattn.cache;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.cache.MixedModel.LAYERS;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.closed;
import static org.flashattn.fixtures.Expect.thrown;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.PosixFilePermissions;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;
import org.flashattn.Append;
import org.flashattn.BadDataException;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Internals;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.KvCacheFullException;
import org.flashattn.Quantization;
import org.flashattn.SavedSequence;
import org.flashattn.Tensor;
import org.flashattn.cache.CachedLayers.Form;
import org.flashattn.cache.MixedModel.Layer;
import org.flashattn.cache.MixedModel.Text;
import org.flashattn.fixtures.Backlog;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.DisabledOnOs;
import org.junit.jupiter.api.condition.OS;
import org.junit.jupiter.api.io.TempDir;

/** Sequences in host memory and in files. */
@Tag("kernels")
class SavedSequenceTest {
  @TempDir Path folder;

  @OnEveryDevice
  void goesThroughAFileToAnotherDeviceAndPageSize(Target target) throws IOException {
    Path file = folder.resolve("sequence.safetensors");
    Text text;
    SavedSequence saved;
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, LAYERS, 4, 12, 12);
      text = model.step(model.add("tenant"), IntStream.range(0, 23).toArray());
      long allocated = stream.allocatedBytes();
      saved = model.cache.save(text.sequence());
      assertThat(stream.allocatedBytes()).isEqualTo(allocated);
    }
    saved.write(file);
    saved.close();
    closed(() -> saved.write(file), "the saved sequence is closed");
    assertThat(folder.toFile().list()).containsExactly("sequence.safetensors");

    try (DeviceStream stream = Device.cpu().newStream();
        SavedSequence read = SavedSequence.read(file)) {
      MixedModel model = new MixedModel(stream, LAYERS, 7, 12, 12);
      Text restored = model.step(text.on(model.cache.restore(read)), new int[14]);
      model.cache.remember(restored.sequence(), restored.ids());
      assertThat(model.step(model.add("tenant", restored.ids()), 1).tokens()).hasSize(36);
    }
  }

  @OnEveryDevice
  void keepsEveryStoredType(Target target) throws IOException {
    Path file = folder.resolve("sequence");
    for (Form form :
        List.of(
            new Form(DataType.UINT4X2, false, 8, 4, 4, 8),
            new Form(DataType.E4M3, true, 8, 4, 4, 8),
            Form.latent(DataType.MLA656, 1, 4, 8))) {
      try (DeviceStream stream = target.open()) {
        CachedLayers layers = new CachedLayers(stream, form);
        Sequence first = layers.add();
        layers.step(List.of(first), 5);
        try (SavedSequence saved = layers.cache.save(first)) {
          saved.write(file);
        }
        try (SavedSequence read = SavedSequence.read(file)) {
          Sequence second = layers.cache.restore(read);
          layers.model.fork(first, second);
          layers.step(List.of(second), 1);
        }
      }
    }
  }

  @OnEveryGpu
  void swappingDoesNotWaitForTheStream(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, LAYERS, 4, 12, 12);
      Text text = model.step(model.add("a"), IntStream.range(0, 23).toArray());
      KvCache scaled = scaledBy(stream, 0.5f);
      KvCache.Batch batch = scaled.newBatch(1, 64, 64);
      Sequence summarised = scaled.add();
      batch.extend(List.of(summarised), 64);
      // The emulator would wait for the upload by which a sequence leaves its step.
      batch.extend(List.of());
      model.batch.extend(List.of());
      List<Sequence> restored = new ArrayList<>();
      new Backlog(stream)
          .isNotAwaitedBy(
              () -> {
                restored.add(swap(model.cache, text.sequence()));
                swap(scaled, summarised);
              });
      model.step(text.on(restored.get(0)), 1);
    }
  }

  @OnEveryDevice
  void queuedCopiesKeepTheirOrderWithLaterStepsAndOtherStreams(Target target) {
    try (DeviceStream stream = target.open();
        DeviceStream other = target.open();
        DeviceStream host = Device.cpu().newStream()) {
      Backlog backlog = new Backlog(stream);
      MixedModel model = new MixedModel(stream, LAYERS, 4, 12, 12);
      for (DeviceStream to : List.of(stream, other, host)) {
        MixedModel second = new MixedModel(to, LAYERS, 5, 12, 12);
        Text text = model.step(model.add("a"), IntStream.range(0, 23).toArray());
        Sequence restored;
        backlog.add();
        try (SavedSequence saved = model.cache.save(text.sequence())) {
          model.cache.free(text.sequence());
          restored = second.cache.restore(saved);
        }
        Sequence next = model.step(model.add("b"), new int[23]).sequence();
        model.cache.free(swap(model.cache, next));
        second.step(text.on(restored), 1);
      }
    }
  }

  @OnEveryGpu
  void badDataBeforeASaveStopsItsFile(Target target) {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, LAYERS, 4, 8, 8);
      Sequence sequence = model.step(model.add("a"), 1).sequence();
      new Backlog(stream).addFault();
      try (SavedSequence saved = model.cache.save(sequence)) {
        thrown(BadDataException.class, () -> saved.write(folder.resolve("sequence")), "k_len");
      }
      assertThat(folder.toFile().list()).isEmpty();
    }
  }

  @OnEveryDevice
  void aLongSequenceOnScatteredPagesCrossesInPieces(Target target) {
    int heads = 3;
    int size = 8;
    int length = 1000;
    try (DeviceStream stream = target.open()) {
      KvCache cache =
          KvCache.builder(stream)
              .layers(1)
              .heads(heads)
              .headSize(size)
              .latent(1)
              .type(FP32)
              .pages(65)
              .build();
      KvCache.Batch batch = cache.newBatch(1, length, length);
      Sequence gap = cache.add();
      batch.extend(List.of(gap), 100);
      cache.free(gap);
      Sequence sequence = cache.add();
      float[] places = new float[length];
      IntStream.range(0, length).forEach(i -> places[i] = (float) i);
      Tensor keys =
          stream.tensor(FP32, length, 1, 1).copyFrom(places).broadcast(length, heads, size);
      batch.extend(List.of(sequence), length);
      Append.plain().run(stream, batch.appendInputs(0, keys));
      try (SavedSequence saved = cache.save(sequence)) {
        assertThat(saved.bytes()).isEqualTo(4L * length * heads * size);
        cache.free(sequence);
        batch.extend(List.of(cache.add()), 1);
        Sequence restored = cache.restore(saved);
        Tensor q = keys.slice(0, 0, 1);
        Tensor stored = Internals.keysOf(batch.attentionInputs(0, q));
        float[] last = stored.select(3, size - 1).select(2, heads - 1).toFloatArray();
        assertThat(
                IntStream.of(cache.slots(restored, IntStream.range(0, length).toArray()))
                    .map(slot -> (int) last[slot])
                    .toArray())
            .isEqualTo(IntStream.range(0, length).toArray());
      }
    }
  }

  @Test
  void anotherModelOrNoRoomLeavesTheCacheAsItWas() {
    try (DeviceStream stream = Device.cpu().newStream();
        SavedSequence saved = sample(stream)) {
      List<Layer> wider = new ArrayList<>(LAYERS);
      wider.set(5, new Layer(FP32, 1, 4, 13, 5));
      KvCache other = new MixedModel(stream, wider, 4, 8, 8).cache;
      badArgument(() -> other.restore(saved), "layer 5", "window_left=12", "window_left=13");
      KvCache fewer = new MixedModel(stream, LAYERS.subList(0, 2), 4, 8, 8).cache;
      badArgument(() -> fewer.restore(saved), "has 6 layers", "2");
      KvCache small = new MixedModel(stream, LAYERS, 4, 8, 2).cache;
      thrown(KvCacheFullException.class, () -> small.restore(saved), "windowLeft 12");
      assertThat(IntStream.of(0, 1, 5).map(small::availableLayerPages)).containsExactly(8, 2, 2);
      assertThat(other.availablePages()).isEqualTo(8);
    }
  }

  @Test
  void otherFixedScalesAreRefused() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      KvCache first = scaledBy(stream, 0.5f);
      try (SavedSequence saved = first.save(first.add())) {
        assertThat(scaledBy(stream, 0.5f).restore(saved).length()).isZero();
        badArgument(() -> scaledBy(stream, 0.25f).restore(saved), "layers.0.k_scale", "other");
      }
    }
  }

  @Test
  void aDamagedFileIsRefusedWithTheCause() throws IOException {
    Path file = folder.resolve("sequence");
    try (DeviceStream stream = Device.cpu().newStream();
        SavedSequence saved = sample(stream)) {
      saved.write(file);
      byte[] whole = Files.readAllBytes(file);
      for (int kept : new int[] {0, 5, 100, whole.length - 1}) {
        Files.write(file, Arrays.copyOf(whole, kept));
        thrown(IOException.class, () -> SavedSequence.read(file), "cut off");
      }
      edit(file, whole, "\"version\":\"1\"", "\"version\":\"2\"");
      thrown(IOException.class, () -> SavedSequence.read(file), "version is '2'");
      edit(file, whole, "\"format\"", "\"formal\"");
      thrown(IOException.class, () -> SavedSequence.read(file), "no 'format'");
      edit(file, whole, "\"length\":\"10\"", "\"length\":\"-1\"");
      thrown(IOException.class, () -> SavedSequence.read(file), "length is '-1'");

      KvCache cache = new MixedModel(stream, LAYERS, 4, 8, 8).cache;
      edit(file, whole, "\"length\":\"10\"", "\"length\":\"11\"");
      try (SavedSequence read = SavedSequence.read(file)) {
        badArgument(() -> cache.restore(read), "layers.0.k is FP32[10, 1, 8]", "[11, 1, 8]");
      }
      assertThat(cache.availablePages()).isEqualTo(8);

      Path taken = Files.createDirectories(folder.resolve("taken/child")).getParent();
      thrown(IOException.class, () -> saved.write(taken), "taken");
      assertThat(folder.toFile().list()).containsExactlyInAnyOrder("sequence", "taken");
    }
  }

  @Test
  void aFileKeepsAScopeThatEndsInHalfACharacter() throws IOException {
    Path file = folder.resolve("sequence");
    String whole = Character.toString(0x1F600);
    String scope = whole + whole.charAt(0);
    try (DeviceStream stream = Device.cpu().newStream()) {
      MixedModel model = new MixedModel(stream, LAYERS, 4, 8, 8);
      KvCache cache = model.cache;
      try (SavedSequence saved = cache.save(model.step(model.add(scope), new int[4]).sequence())) {
        saved.write(file);
      }
      try (SavedSequence read = SavedSequence.read(file)) {
        cache.remember(cache.restore(read), new int[4]);
      }
      assertThat(cache.addPrompt(whole + "?", new int[5]).length()).isZero();
      assertThat(cache.addPrompt(scope, new int[5]).length()).isEqualTo(4);
    }
  }

  @Test
  @DisabledOnOs(OS.WINDOWS)
  void aPrivateFileStaysPrivate() throws IOException {
    Path file = Files.createTempFile(folder, "sequence", null);
    try (DeviceStream stream = Device.cpu().newStream();
        SavedSequence saved = sample(stream)) {
      saved.write(file);
    }
    assertThat(PosixFilePermissions.toString(Files.getPosixFilePermissions(file)))
        .isEqualTo("rw-------");
  }

  /** The file is a {@link #sample} in the first format. It must never be written again. */
  @Test
  void opensAFileOfVersionOne() throws IOException {
    Path file = folder.resolve("sequence");
    try (var stored = getClass().getResourceAsStream("sequence-1.safetensors")) {
      Files.copy(stored, file);
    }
    try (DeviceStream stream = Device.cpu().newStream();
        SavedSequence read = SavedSequence.read(file)) {
      MixedModel model = new MixedModel(stream, LAYERS, 4, 8, 8);
      Text text = model.step(model.add("a"), new int[10]);
      model.step(text.on(model.cache.restore(read)), 1, 2);
    }
  }

  static SavedSequence sample(DeviceStream stream) {
    MixedModel model = new MixedModel(stream, LAYERS, 4, 8, 8);
    return model.cache.save(model.step(model.add("a"), new int[10]).sequence());
  }

  private static Sequence swap(KvCache cache, Sequence sequence) {
    try (SavedSequence saved = cache.save(sequence)) {
      cache.free(sequence);
      return cache.restore(saved);
    }
  }

  private static KvCache scaledBy(DeviceStream stream, float scale) {
    Quantization both =
        Quantization.of(stream.tensor(FP32, 1, 1, 1, 1).copyFrom(new float[] {scale}));
    return KvCache.builder(stream)
        .layers(1)
        .heads(1)
        .headSize(4)
        .type(DataType.INT8)
        .pages(4)
        .summaries(64)
        .quantization(0, both, both)
        .build();
  }

  private static void edit(Path file, byte[] whole, String old, String changed) throws IOException {
    Files.writeString(file, new String(whole, ISO_8859_1).replace(old, changed), ISO_8859_1);
  }
}
