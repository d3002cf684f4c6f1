package org.flashattn.samples.examples.generate;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIOException;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;

import java.io.IOException;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.DisabledOnOs;
import org.junit.jupiter.api.condition.OS;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

class HubTest {
  private static final String SHARD = "model-1.safetensors";

  private final Map<String, String> variables = new HashMap<>();
  private final StringWriter progress = new StringWriter();
  private MockHub hub;
  private Path repository;

  @TempDir Path remote;
  @TempDir Path cache;

  @BeforeEach
  void start() throws IOException {
    hub = new MockHub(new TinyCheckpoint().save(remote, 2));
    repository = cache.resolve("huggingface/hub/models--owner--tiny");
    variables.put("HF_ENDPOINT", hub.address() + "/");
    variables.put("HF_TOKEN", MockHub.TOKEN);
    variables.put("XDG_CACHE_HOME", cache.toString());
  }

  @AfterEach
  void stop() {
    hub.close();
  }

  @Test
  void downloadsOnce() throws IOException {
    Path folder = locate();
    assertThat(folder.resolve(SHARD)).hasSameBinaryContentAs(remote.resolve(SHARD));
    assertThat(progress.toString()).contains(SHARD).doesNotContain(MockHub.TOKEN);
    hub.requests.clear();
    assertThat(locate()).isEqualTo(folder);
    assertThat(hub.requests).isEmpty();
  }

  @Test
  void laysFilesOutAsHuggingFaceDoes() throws IOException {
    Path folder = locate();
    assertThat(folder).isEqualTo(repository.resolve("snapshots/c0ffee"));
    assertThat(repository.resolve("refs/main")).content().isEqualTo("c0ffee");
    assertThat(repository.resolve(".no_exist/c0ffee/chat_template.jinja")).isEmptyFile();
  }

  @Test
  void deletingTheReferenceUpdatesAModel() throws IOException {
    locate();
    hub.commit = "decaf";
    hub.revision = "decaf";
    Files.writeString(remote.resolve("chat_template.jinja"), "new");
    assertThat(locate().resolve("chat_template.jinja")).doesNotExist();
    Files.delete(repository.resolve("refs/main"));
    assertThat(locate().resolve("chat_template.jinja")).hasContent("new");
  }

  @Test
  @DisabledOnOs(value = OS.WINDOWS, disabledReason = "Symbolic links need a privilege there")
  void followsAnotherProgramsLinksAndReplacesBrokenOnes() throws IOException {
    Path folder = cacheAsAnotherProgram();
    Files.createDirectories(repository.resolve("blobs"));
    for (String file : List.of("config.json", "tokenizer.json")) {
      Files.move(folder.resolve(file), repository.resolve("blobs").resolve(file));
      Files.createSymbolicLink(folder.resolve(file), Path.of("../../blobs", file));
    }
    Files.delete(repository.resolve("blobs/tokenizer.json"));
    assertThat(locate().resolve("tokenizer.json")).isRegularFile();
    assertThat(hub.served).containsExactly("tokenizer.json");
  }

  @ParameterizedTest
  @CsvSource({"HF_HOME, other/hub", "HF_HUB_CACHE, other"})
  void aVariableMovesTheCache(String name, String expected) throws IOException {
    variables.put("HF_HOME", cache.resolve("unused").toString());
    variables.put(name, cache.resolve("other").toString());
    assertThat(locate()).startsWith(cache.resolve(expected).resolve("models--owner--tiny"));
  }

  @Test
  void aTildeIsTheHomeFolder() {
    assertThat(new HubEnvironment(Map.of("HF_HOME", "~/models")).cache())
        .isEqualTo(Path.of(System.getProperty("user.home"), "models", "hub"));
  }

  @Test
  void completesWhatAnotherProgramHasCached() throws IOException {
    Path folder = cacheAsAnotherProgram();
    Files.writeString(remote.resolve("generation_config.json"), "{}");
    assertThat(locate()).isEqualTo(folder);
    assertThat(hub.served).containsExactly("generation_config.json");
  }

  @Test
  void usesACachedModelOffline() throws IOException {
    variables.put("HF_HUB_OFFLINE", "1");
    assertThatIOException().isThrownBy(this::locate).withMessageContaining("HF_HUB_OFFLINE");
    Path folder = cacheAsAnotherProgram();
    assertThat(locate()).isEqualTo(folder);
    assertThat(hub.requests).isEmpty();
  }

  @Test
  void doesNotTakeAHiddenModelForOneWithoutFiles() throws IOException {
    Path folder = cacheAsAnotherProgram();
    hub.hidesModel = true;
    assertThat(locate()).isEqualTo(folder);
    assertThat(progress.toString()).contains("Using only the files in", "404");
    assertThat(repository.resolve(".no_exist")).doesNotExist();
  }

  @Test
  void doesNotTakeAFailureOfTheStorageForAFileThatIsNotPublished() throws IOException {
    hub.lostFile = "model.safetensors.index.json";
    assertThatIOException()
        .isThrownBy(this::locate)
        .withMessageContainingAll("redirects to", "404", hub.lostFile);
    hub.lostFile = "";
    assertThat(locate().resolve(SHARD)).exists();
  }

  @Test
  void usesAModelThatAnEarlierReleaseStored() throws IOException {
    Path stored = new TinyCheckpoint().save(cache.resolve("flashattn/models/owner/tiny"), 1);
    Files.createFile(stored.resolve(".complete"));
    assertThat(locate()).isEqualTo(stored);
    assertThat(hub.requests).isEmpty();
  }

  @Test
  void keepsOnlyWholeFilesAndFetchesTheRestLater() throws IOException {
    hub.cutOffFile = SHARD;
    assertThatIOException().isThrownBy(this::locate).withMessageContaining(SHARD);
    assertThat(repository.resolve("snapshots/c0ffee").resolve(SHARD)).doesNotExist();
    assertThat(repository.resolve("blobs")).isEmptyDirectory();
    hub.cutOffFile = "";
    hub.served.clear();
    locate();
    assertThat(hub.served).containsExactly(SHARD);
  }

  @Test
  void refusesAModelBeforeFetchingItsWeights() throws IOException {
    Files.writeString(remote.resolve("config.json"), "{\"model_type\": \"bert\"}");
    assertThatIllegalArgumentException().isThrownBy(this::locate).withMessageContaining("bert");
    assertThat(hub.served).containsExactly("config.json");
  }

  @Test
  void refusesAShardOutsideTheFolder() throws IOException {
    TinyCheckpoint.writeJson(
        remote.resolve("model.safetensors.index.json"),
        Map.of("weight_map", Map.of("x", "../a.safetensors")));
    assertThatIllegalArgumentException()
        .isThrownBy(this::locate)
        .withMessageContaining("same folder");
  }

  @Test
  void doesNotMakeAPathOfAStrangeCommit() throws IOException {
    hub.commit = "../..";
    hub.revision = "main";
    assertThat(locate()).isEqualTo(repository.resolve("snapshots/main"));
  }

  @Test
  void theTokenFollowsRedirectsOnlyWithinTheHub() throws IOException {
    assertThat(locate("owner/old")).hasFileName("c0ffee");
    assertThat(hub.served).contains(SHARD);
    assertThat(hub.tokensAtStorage).isEmpty();
  }

  @ParameterizedTest
  @ValueSource(booleans = {false, true})
  void readsTheStoredToken(boolean isMoved) throws IOException {
    Path file = cache.resolve(isMoved ? "other/key" : "huggingface/token");
    Files.createDirectories(file.getParent());
    Files.writeString(file, "\uFEFF" + MockHub.TOKEN + "\r\n");
    variables.put("HF_TOKEN_PATH", isMoved ? file.toString() : "");
    variables.put("HF_TOKEN", "wins");
    assertThatIOException()
        .isThrownBy(this::locate)
        .withMessageContaining("401")
        .withMessageNotContainingAny("wins", MockHub.TOKEN);
    variables.remove("HF_TOKEN");
    assertThat(locate().resolve(SHARD)).exists();
    assertThat(hub.tokensAtStorage).isEmpty();
  }

  @Test
  void doesNotPrintABadToken() {
    variables.put("HF_TOKEN", "top secret");
    assertThatIllegalArgumentException()
        .isThrownBy(this::locate)
        .withMessageContaining("HF_TOKEN has a space")
        .withMessageNotContaining("secret");
  }

  @ParameterizedTest
  @CsvSource({"HF_TOKEN, ''", "HF_HUB_DISABLE_IMPLICIT_TOKEN, true"})
  void asksForAToken(String name, String value) {
    variables.put(name, value);
    assertThatIOException().isThrownBy(this::locate).withMessageContainingAll("401", "HF_TOKEN");
    assertThat(cache).isEmptyDirectory();
  }

  @ParameterizedTest
  @ValueSource(strings = {"tiny", "../tiny", "owner/..", "/no/such/folder", "a--b/c"})
  void refusesWhatIsNeitherAFolderNorAName(String model) {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> locate(model))
        .withMessageContaining("expected a folder");
  }

  /** As {@code hf download} does, which does not note the files that a model lacks. */
  private Path cacheAsAnotherProgram() throws IOException {
    Files.writeString(
        Files.createDirectories(repository.resolve("refs")).resolve("main"), "c0ffee");
    return new TinyCheckpoint().save(repository.resolve("snapshots/c0ffee"), 1);
  }

  private Path locate() throws IOException {
    return locate("owner/tiny");
  }

  private Path locate(String model) throws IOException {
    return Hub.locate(model, variables, new PrintWriter(progress, true));
  }
}
