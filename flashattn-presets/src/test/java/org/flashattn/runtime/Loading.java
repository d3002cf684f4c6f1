package org.flashattn.runtime;

import java.io.File;
import java.io.IOException;
import java.net.URL;
import java.net.URLClassLoader;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import org.flashattn.Backend;
import org.flashattn.Cpu;
import org.flashattn.Device;

/** The programs that {@link LoadingTest} runs. Arguments after the first name back ends. */
final class Loading {
  private Loading() {}

  public static void main(String[] args) throws Exception {
    List<String> backends = List.of(args).subList(1, args.length);
    switch (args[0]) {
      case "once" -> System.out.println(new Application().apply(backends));
      case "twice" -> {
        System.out.println("first: " + FreshJvm.refusal(Device::cpu));
        System.out.println("second: " + FreshJvm.refusal(Cpu::threads));
      }
      case "siblings" -> deploySideBySide(backends);
      case "shared-javacpp" -> deployOverSharedJavaCpp(backends);
      default -> throw new IllegalArgumentException(args[0]);
    }
  }

  /** Attends on each of the named back ends, or says why it cannot. */
  public static final class Application implements Function<List<String>, String> {
    @Override
    public String apply(List<String> backends) {
      try {
        return backends.stream().map(Application::attend).toList().toString();
      } catch (IllegalStateException e) {
        return e.getMessage();
      }
    }

    private static String attend(String name) {
      Backend backend = Backend.valueOf(name);
      return backend
          .unavailableReason()
          .orElseGet(() -> name + " on " + FreshJvm.attend(backend.devices().get(0)));
    }
  }

  /** As a server does: two applications start at once, and one of them is then deployed again. */
  private static void deploySideBySide(List<String> backends) throws Exception {
    ClassLoader parent = ClassLoader.getPlatformClassLoader();
    Function<List<String>, String> staying = load(new URLClassLoader(classPath(), parent));
    CompletableFuture<String> beside = CompletableFuture.supplyAsync(() -> staying.apply(backends));
    for (int deployment = 0; deployment < 2; deployment++) {
      System.out.println(load(new URLClassLoader(classPath(), parent)).apply(backends));
      System.gc();
    }
    System.out.println(beside.get());
    System.out.println(staying.apply(backends));
  }

  private static void deployOverSharedJavaCpp(List<String> backends) throws Exception {
    ClassLoader withoutFlashattn =
        new ClassLoader(Loading.class.getClassLoader()) {
          @Override
          protected Class<?> loadClass(String name, boolean resolve) throws ClassNotFoundException {
            if (name.startsWith("org.flashattn.")) {
              throw new ClassNotFoundException(name);
            }
            return super.loadClass(name, resolve);
          }
        };
    System.out.println(load(new URLClassLoader(classPath(), withoutFlashattn)).apply(backends));
  }

  @SuppressWarnings("unchecked")
  private static Function<List<String>, String> load(ClassLoader loader)
      throws ReflectiveOperationException {
    return (Function<List<String>, String>)
        loader.loadClass(Application.class.getName()).getConstructor().newInstance();
  }

  private static URL[] classPath() throws IOException {
    List<URL> urls = new ArrayList<>();
    for (String entry : System.getProperty("java.class.path").split(File.pathSeparator, -1)) {
      urls.add(new File(entry).toURI().toURL());
    }
    return urls.toArray(URL[]::new);
  }
}
