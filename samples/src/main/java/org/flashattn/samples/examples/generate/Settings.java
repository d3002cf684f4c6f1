package org.flashattn.samples.examples.generate;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParseException;
import com.google.gson.JsonParser;
import com.google.gson.JsonPrimitive;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Optional;
import java.util.Set;
import java.util.function.Predicate;

/** An object in one of a checkpoint's JSON files. A null counts as absent. */
record Settings(String file, JsonObject json) {
  static Settings read(Path path) throws IOException {
    try {
      if (JsonParser.parseString(TextFile.read(path)) instanceof JsonObject json) {
        return new Settings(path.toString(), json);
      }
      throw new IOException(path + " is not a JSON object");
    } catch (JsonParseException e) {
      throw new IOException(path + " is not valid JSON", e);
    }
  }

  static Settings readIfPresent(Path path) throws IOException {
    return Files.exists(path) ? read(path) : new Settings(path.toString(), new JsonObject());
  }

  Set<String> keys() {
    return json.keySet();
  }

  Optional<JsonElement> find(String key) {
    return Optional.ofNullable(json.get(key)).filter(value -> !value.isJsonNull());
  }

  boolean has(String key) {
    return find(key).isPresent();
  }

  Settings object(String key) {
    JsonElement value = find(key).orElseGet(JsonObject::new);
    if (!value.isJsonObject()) {
      throw refuse(key, "an object");
    }
    return new Settings(file, value.getAsJsonObject());
  }

  String text(String key, String fallback) {
    return has(key) ? primitive(key, JsonPrimitive::isString, "a string").getAsString() : fallback;
  }

  boolean flag(String key) {
    return has(key) && primitive(key, JsonPrimitive::isBoolean, "true or false").getAsBoolean();
  }

  double positive(String key) {
    return primitive(key, x -> x.isNumber() && x.getAsDouble() > 0, "a positive number")
        .getAsDouble();
  }

  double positive(String key, double fallback) {
    return has(key) ? positive(key) : fallback;
  }

  int count(String key) {
    return primitive(key, x -> isIndex(x) && x.getAsInt() > 0, "a positive integer").getAsInt();
  }

  int count(String key, int fallback) {
    return has(key) ? count(key) : fallback;
  }

  int index(String key, int fallback) {
    return has(key) ? primitive(key, Settings::isIndex, "an integer from 0").getAsInt() : fallback;
  }

  List<String> texts(String key) {
    if (json.get(key) instanceof JsonArray array
        && array.asList().stream().allMatch(x -> x instanceof JsonPrimitive p && p.isString())) {
      return array.asList().stream().map(JsonElement::getAsString).toList();
    }
    throw refuse(key, "a list of strings");
  }

  /** Reads a token's number, or a list of them. */
  List<Integer> tokens(String key) {
    List<JsonElement> values =
        find(key)
            .map(x -> x.isJsonArray() ? x.getAsJsonArray().asList() : List.of(x))
            .orElse(List.of());
    if (!values.stream().allMatch(Settings::isIndex)) {
      throw refuse(key, "a token's number or a list of them");
    }
    return values.stream().map(JsonElement::getAsInt).toList();
  }

  IllegalArgumentException refuse(String key, String expected) {
    String actual = find(key).map(JsonElement::toString).orElse("missing");
    return new IllegalArgumentException(
        "%s: %s is %s; expected %s".formatted(file, key, actual, expected));
  }

  private JsonPrimitive primitive(String key, Predicate<JsonPrimitive> isValid, String expected) {
    return find(key)
        .filter(JsonElement::isJsonPrimitive)
        .map(JsonElement::getAsJsonPrimitive)
        .filter(isValid)
        .orElseThrow(() -> refuse(key, expected));
  }

  private static boolean isIndex(JsonElement value) {
    return value.toString().matches("[0-9]{1,9}");
  }
}
