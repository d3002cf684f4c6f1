package org.flashattn.internal.safetensors;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.Channels;
import java.nio.channels.FileChannel;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;

/** The start of a file: a 64-bit length, then that many bytes of JSON that describe the rest. */
record Header(long length, Map<String, String> metadata, Map<String, StoredTensor> tensors) {
  static final String METADATA = "__metadata__";

  /** The format's own limit. */
  private static final long MAX_LENGTH = 100_000_000;

  /** Reads the header of a newly opened file, and checks every claim against the file's size. */
  static Header read(FileChannel file) throws IOException {
    InputStream bytes = Channels.newInputStream(file);
    long length = checkedLength(bytes.readNBytes(Long.BYTES), file.size());
    Header header =
        HeaderParser.parse(new InputStreamReader(new Prefix(bytes, length), UTF_8), length);
    header.checkTensorsFill(file.size() - header.dataStart());
    return header;
  }

  long dataStart() {
    return Long.BYTES + length;
  }

  private static long checkedLength(byte[] start, long fileSize) throws MalformedFileException {
    if (start.length < Long.BYTES) {
      throw new MalformedFileException(
          "the file is cut off: it has " + fileSize + " bytes, too few for a safetensors header");
    }
    long length = ByteBuffer.wrap(start).order(ByteOrder.LITTLE_ENDIAN).getLong();
    if (length < 0 || length > MAX_LENGTH) {
      throw new MalformedFileException(
          "not a safetensors file: " + describe(new String(start, ISO_8859_1), length));
    }
    if (length > fileSize - Long.BYTES) {
      throw new MalformedFileException(
          "the file is cut off: its header claims %s bytes, but only %s follow"
              .formatted(length, fileSize - Long.BYTES));
    }
    return length;
  }

  private static String describe(String start, long length) {
    if (start.startsWith("PK\3\4")) {
      return "it is a zip archive, as torch.save writes; use safetensors.torch.save_file";
    }
    if (start.equals("version ")) {
      return "it looks like a Git LFS pointer; fetch the file with git lfs pull";
    }
    return "its header claims %s bytes, and the format allows %s"
        .formatted(Long.toUnsignedString(length), MAX_LENGTH);
  }

  /** The format has the tensors back to back, with nothing between or after them. */
  private void checkTensorsFill(long dataBytes) throws MalformedFileException {
    List<StoredTensor> inOrder = new ArrayList<>(tensors.values());
    inOrder.sort(Comparator.comparingLong(StoredTensor::begin));
    long next = 0;
    for (StoredTensor tensor : inOrder) {
      if (tensor.end() > dataBytes) {
        throw new MalformedFileException(
            "the file is cut off: its header ends tensor '%s' at byte %s, but the data has %s bytes"
                .formatted(tensor.name(), tensor.end(), dataBytes));
      }
      if (tensor.begin() == tensor.end()) {
        continue;
      }
      if (tensor.begin() != next) {
        String fault = tensor.begin() < next ? "overlaps another" : "leaves a gap";
        throw new MalformedFileException(
            "tensor '%s' in the header %s: its data_offsets start at %s; expected %s"
                .formatted(tensor.name(), fault, tensor.begin(), next));
      }
      next = tensor.end();
    }
    if (next != dataBytes) {
      throw new MalformedFileException(
          "the header accounts for %s bytes of data, but the file has %s"
              .formatted(next, dataBytes));
    }
  }

  /** The first bytes of another stream. */
  private static final class Prefix extends InputStream {
    private final InputStream source;
    private long left;

    Prefix(InputStream source, long length) {
      this.source = source;
      this.left = length;
    }

    @Override
    public int read() throws IOException {
      byte[] one = new byte[1];
      return read(one, 0, 1) < 0 ? -1 : Byte.toUnsignedInt(one[0]);
    }

    @Override
    public int read(byte[] into, int offset, int length) throws IOException {
      int count = left == 0 ? -1 : source.read(into, offset, (int) Math.min(length, left));
      left -= Math.max(count, 0);
      return count;
    }
  }
}
