package org.flashattn.internal.safetensors;

import com.google.gson.Strictness;
import com.google.gson.stream.JsonReader;
import com.google.gson.stream.JsonToken;
import com.google.gson.stream.MalformedJsonException;
import java.io.EOFException;
import java.io.IOException;
import java.io.Reader;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** Parses a header's JSON as a stream, so that it stops at the first fault. */
final class HeaderParser {
  private final JsonReader json;
  private final Map<String, String> metadata = new LinkedHashMap<>();
  private final Map<String, StoredTensor> tensors = new LinkedHashMap<>();

  private HeaderParser(Reader text) {
    json = new JsonReader(text);
    json.setStrictness(Strictness.STRICT);
  }

  /** Parses a header that the file says is {@code length} bytes long. */
  static Header parse(Reader text, long length) throws IOException {
    HeaderParser parser = new HeaderParser(text);
    String header = "the header of " + length + " bytes ";
    try {
      parser.readObject(parser::readEntry);
    } catch (EOFException e) {
      throw new MalformedFileException(header + "ends before its JSON does", e);
    } catch (MalformedJsonException e) {
      throw new MalformedFileException(header + "is not valid JSON at " + parser.json.getPath(), e);
    }
    if (!parser.isAtEnd()) {
      throw new MalformedFileException(header + "goes on after the end of its JSON");
    }
    return new Header(length, parser.metadata, parser.tensors);
  }

  private boolean isAtEnd() throws IOException {
    try {
      return json.peek() == JsonToken.END_DOCUMENT;
    } catch (MalformedJsonException e) {
      return false;
    }
  }

  private void readEntry(String name) throws IOException {
    if (!name.equals(Header.METADATA)) {
      TensorFields fields = new TensorFields(name);
      readObject(fields::read);
      tensors.put(name, fields.toTensor());
    } else if (json.peek() == JsonToken.NULL) {
      json.nextNull();
    } else {
      readObject(key -> metadata.put(key, readString()));
    }
  }

  private interface MemberReader {
    void read(String name) throws IOException;
  }

  private void readObject(MemberReader member) throws IOException {
    expect(JsonToken.BEGIN_OBJECT, "an object");
    json.beginObject();
    Set<String> seen = new HashSet<>();
    while (json.hasNext()) {
      String name = json.nextName();
      if (!seen.add(name)) {
        throw new MalformedFileException("the header has " + json.getPath() + " twice");
      }
      member.read(name);
    }
    json.endObject();
  }

  private String readString() throws IOException {
    expect(JsonToken.STRING, "a string");
    return json.nextString();
  }

  private List<Long> readSizes() throws IOException {
    expect(JsonToken.BEGIN_ARRAY, "a list");
    json.beginArray();
    List<Long> sizes = new ArrayList<>();
    while (json.hasNext()) {
      expect(JsonToken.NUMBER, "a number");
      String size = json.nextString();
      if (!size.matches("[0-9]{1,18}")) {
        throw new MalformedFileException(
            "the header has %s at %s; expected a whole number from 0 to below 10^18"
                .formatted(size, json.getPreviousPath()));
      }
      sizes.add(Long.valueOf(size));
    }
    json.endArray();
    return sizes;
  }

  private void expect(JsonToken token, String description) throws IOException {
    if (json.peek() != token) {
      throw new MalformedFileException(
          "the header should have " + description + " at " + json.getPath());
    }
  }

  /** The members of one tensor's object, which may come in any order. */
  private final class TensorFields {
    private final String name;
    private String dtype;
    private List<Long> shape;
    private List<Long> offsets;

    TensorFields(String name) {
      this.name = name;
    }

    void read(String field) throws IOException {
      switch (field) {
        case "dtype" -> dtype = readString();
        case "shape" -> shape = readSizes();
        case "data_offsets" -> offsets = readSizes();
        default -> json.skipValue();
      }
    }

    StoredTensor toTensor() throws MalformedFileException {
      if (dtype == null || shape == null || offsets == null) {
        throw fault(
            "has no " + (dtype == null ? "dtype" : shape == null ? "shape" : "data_offsets"));
      }
      ElementType type =
          ElementType.named(dtype).orElseThrow(() -> fault("has the unknown dtype " + dtype));
      if (offsets.size() != 2 || offsets.get(0) > offsets.get(1)) {
        throw fault("has data_offsets " + offsets + "; expected [begin, end]");
      }
      long needed = bytesNeeded(type);
      long given = offsets.get(1) - offsets.get(0);
      if (needed != given) {
        throw fault(
            "is %s with shape %s, which takes %s bytes, but its data_offsets span %s"
                .formatted(type, shape, needed, given));
      }
      return new StoredTensor(name, type, shape, offsets.get(0), offsets.get(1));
    }

    private long bytesNeeded(ElementType type) throws MalformedFileException {
      try {
        return shape.stream().reduce((long) type.bytes(), Math::multiplyExact);
      } catch (ArithmeticException e) {
        throw fault("has shape " + shape + ", whose size overflows 64 bits");
      }
    }

    private MalformedFileException fault(String problem) {
      return new MalformedFileException("tensor '" + name + "' in the header " + problem);
    }
  }
}
