package org.flashattn.internal.safetensors;

import java.util.Arrays;
import java.util.Optional;
import org.flashattn.DataType;

/** The element types of the format, under the names that a header gives them. */
public enum ElementType {
  BOOL(1, DataType.BOOL),
  U8(1, DataType.UINT8),
  I8(1, DataType.INT8),
  F8_E4M3(1, DataType.E4M3),
  F8_E5M2(1, DataType.E5M2),
  U16(2, null),
  I16(2, null),
  F16(2, DataType.FP16),
  BF16(2, DataType.BF16),
  U32(4, null),
  I32(4, DataType.INT32),
  F32(4, DataType.FP32),
  U64(8, null),
  I64(8, null),
  F64(8, null);

  private final int bytes;
  private final DataType dataType;

  ElementType(int bytes, DataType dataType) {
    this.bytes = bytes;
    this.dataType = dataType;
  }

  /** Returns the size of one element. */
  public int bytes() {
    return bytes;
  }

  /** Returns the library's type with the same bits, if it has one. */
  public Optional<DataType> dataType() {
    return Optional.ofNullable(dataType);
  }

  static Optional<ElementType> named(String name) {
    return Arrays.stream(values()).filter(type -> type.name().equals(name)).findFirst();
  }

  static ElementType of(DataType dataType) {
    if (dataType == DataType.UINT4X2 || dataType == DataType.MLA656) {
      return U8; // The format has neither.
    }
    return Arrays.stream(values())
        .filter(type -> type.dataType == dataType)
        .findFirst()
        .orElseThrow(() -> new IllegalArgumentException("safetensors cannot hold " + dataType));
  }
}
