package com.example;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import org.flashattn.Attention;
import org.flashattn.Backend;
import org.flashattn.Cpu;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** Attends on every back end, and then prints the files that its arguments name. */
public final class App {
  private App() {}

  public static void main(String[] args) throws IOException {
    for (Backend backend : Backend.values()) {
      System.out.println(
          backend + ": " + backend.unavailableReason().orElseGet(() -> mean(backend)));
    }
    System.out.println("Instructions: " + Cpu.instructionSets());
    for (String file : args) {
      Files.readAllLines(Path.of(file)).forEach(System.out::println);
    }
  }

  /** Equal scores over the values 1 and 3 give 2. */
  private static String mean(Backend backend) {
    try (DeviceStream stream = backend.devices().get(0).newStream()) {
      Tensor zeros = stream.tensor(DataType.BF16, 1, 2, 1, 1).copyFrom(new float[2]);
      Tensor v = stream.tensor(DataType.BF16, 1, 2, 1, 1).copyFrom(new float[] {1, 3});
      Tensor out = Attention.full().forward(stream, zeros, zeros, v).output();
      return Arrays.toString(out.toFloatArray());
    }
  }
}
